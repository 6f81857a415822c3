const PROTOS: &str = "../../proto";
const SERVICE: &str = "rbacd/identity/v1/certificates.proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTOS}/{SERVICE}");
    tonic_prost_build::configure().compile_fds(protox::compile([SERVICE], [PROTOS])?)?;
    Ok(())
}
