//! `seedbank._native`: the Rust client, made blocking. The Python beside it is the public API, and
//! `_native.pyi` has these signatures.

#![allow(unexpected_cfgs, reason = "PyO3's macros name a target that this compiler does not know")]

mod certificate;
mod checksum;
mod derive;
mod error;
mod gpu;
mod inherited_sockets;
mod order;
mod portable;
mod process;
mod records;
mod run;
mod sample;
mod state;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader};
use std::path::PathBuf;

use pyo3::prelude::*;

#[pyfunction]
fn cli(py: Python<'_>, arguments: Vec<OsString>, site: PathBuf) -> u8 {
    py.detach(|| seedbank::internal::run_command(arguments, Some(&site)))
}

/// Sixteen hexadecimal digits, in a tenth of the time that any hash in Python's library takes.
#[pyfunction]
fn digest(data: &[u8]) -> String {
    format!("{:016x}", hash(data))
}

/// The `digest` of a file's contents, which are read a piece at a time.
#[pyfunction]
fn digest_file(py: Python<'_>, file: PathBuf) -> PyResult<String> {
    py.detach(|| {
        let mut hasher = xxhash_rust::xxh3::Xxh3::new();
        io::copy(&mut BufReader::with_capacity(1 << 18, File::open(file)?), &mut hasher)?;
        Ok(format!("{:016x}", hasher.digest()))
    })
}

/// The number that `digest` spells.
#[pyfunction]
fn hash(data: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(data)
}

/// Where other hosts may reach this one.
#[pyfunction]
fn own_addresses() -> PyResult<Vec<String>> {
    let all = if_addrs::get_if_addrs()?.into_iter();
    Ok(all
        .filter(|it| !it.is_loopback() && !it.is_link_local())
        .map(|it| it.ip().to_string())
        .collect())
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::certificate::throwaway_certificate;
    #[pymodule_export]
    use super::checksum::{add_block_sums, weighted_sum};
    #[pymodule_export]
    use super::derive::{Derived, Path, opencv_origin, torch_cpu_state};
    #[pymodule_export]
    use super::gpu::current_gpu;
    #[pymodule_export]
    use super::order::{Order, seeds};
    #[pymodule_export]
    use super::portable::PortableFill;
    #[pymodule_export]
    use super::records::{
        StepRecord, TensorsKind, damage_in, histories_in, leave_note, read_steps, remove_note,
    };
    #[pymodule_export]
    use super::run::{Lease, Run};
    #[pymodule_export]
    use super::sample::{fill, gaussian, launch_increment, randint, random_state};
    #[pymodule_export]
    use super::state::{export_state, parse_state};
    #[pymodule_export]
    use super::{cli, digest, digest_file, hash, own_addresses};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::inherited_sockets::let_go_at_every_fork(module.py())
    }
}
