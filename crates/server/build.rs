fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/rbacd");
    let descriptors =
        protox::compile(["rbacd/ads.proto", "rbacd/access_log.proto", "rbacd/counters.proto"], ["../../proto"])?;
    let generator = tonic_prost_build::configure()
        .build_client(false)
        .bytes(".envoy.service.discovery.v3.Packed.value")
        .bytes(".envoy.service.accesslog.v3")
        .bytes(".opentelemetry");
    Ok(generator.compile_fds(descriptors)?)
}
