//! Reads and watches files, the Kubernetes API and JWKS endpoints.
