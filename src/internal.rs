//! What the command, the Python package, the tests and the benchmarks need beyond the documented
//! API. Any release may change it.

pub use crate::client::OpenSockets;
