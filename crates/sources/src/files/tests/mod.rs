#[cfg(target_os = "linux")]
mod events;
mod once;
#[cfg(target_os = "linux")]
mod reload;
