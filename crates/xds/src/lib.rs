//! The ADS state machine over opaque resources, without sockets or clock.
