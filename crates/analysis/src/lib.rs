//! Explains, lints and tests policies without a proxy.
