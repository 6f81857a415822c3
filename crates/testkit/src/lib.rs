//! Real Envoy and Kubernetes fixtures, clients and generators for tests.
