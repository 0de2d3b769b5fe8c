//! The C interface: the Rust client, made blocking. Its doc comments become those of `seedbank.h`.
//!
//! A pointer is taken as a reference or a box wherever Rust has one with the same layout. That
//! leaves `unsafe` to the exported names and to reading a string.

#![allow(unsafe_code, reason = "C finds a function by its unmangled name")]

mod arguments;
mod generator;
mod lease;
mod run;
mod status;
mod threads;
