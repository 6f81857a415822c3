//! Turns a workload's policies into Envoy filters, listeners, clusters and bootstraps.
