//! Real programs behind sidecars, under STRICT and default deny, while their server is replaced.

mod databases;
mod shop;
mod streams;
