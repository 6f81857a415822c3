//! Typed Istio security resources, diagnostics, selection and the reference evaluator.
