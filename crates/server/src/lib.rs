//! ADS and the status API over the index.
