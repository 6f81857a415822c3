//! Reads the entries in which Envoy reports its decisions and its open streams.

mod entry;
mod istio;
mod judge;
mod open_stream;

mod pb {
    #![allow(clippy::all)]
    include!(concat!(env!("OUT_DIR"), "/envoy.data.accesslog.v3.rs"));
}

pub(crate) use entry::Reporter;
pub(crate) use istio::read as read_istio_entry;
pub(crate) use judge::Judge;
