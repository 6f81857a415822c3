fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/rbacd/ads.proto");
    let descriptors = protox::compile(["rbacd/ads.proto"], ["../../proto"])?;
    let generator =
        tonic_prost_build::configure().build_client(false).bytes(".envoy.service.discovery.v3.Packed.value");
    Ok(generator.compile_fds(descriptors)?)
}
