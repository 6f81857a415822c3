fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/rbacd/ztunnel.proto");
    let descriptors = protox::compile(["rbacd/ztunnel.proto"], ["../../proto"])?;
    // In order, so that every replica writes the same bytes.
    Ok(tonic_prost_build::configure().btree_map(".").compile_fds(descriptors)?)
}
