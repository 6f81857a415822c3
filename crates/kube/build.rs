fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/rbacd/kubernetes.proto");
    Ok(tonic_prost_build::configure().compile_fds(protox::compile(["rbacd/kubernetes.proto"], ["../../proto"])?)?)
}
