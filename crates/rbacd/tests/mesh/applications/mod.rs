//! Real programs behind sidecars, under STRICT and default deny, while their server is replaced.

mod databases;
mod ingress;
mod nginx;
mod prometheus;
mod shop;
mod streams;
