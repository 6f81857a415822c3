#[cfg(target_os = "linux")]
mod bursts;
mod once;
#[cfg(target_os = "linux")]
mod reload;
mod trees;
