const PROTOS: &str = "../../proto";
const SERVICES: [&str; 2] = ["rbacd/identity/v1/certificates.proto", "rbacd/identity/istio.proto"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTOS}/rbacd/identity");
    tonic_prost_build::configure().compile_fds(protox::compile(SERVICES, [PROTOS])?)?;
    Ok(())
}
