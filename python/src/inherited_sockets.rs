//! Letting go, in a forked child, of its parent's connections to servers.
//!
//! The server frees a member's seat when its connection closes. A loader worker that outlived a
//! killed member would otherwise keep it open.

use std::cell::Cell;
use std::fs::File;
use std::os::fd::AsRawFd;

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use seedbank::internal::OpenSockets;

thread_local! {
    /// Held by the thread that forks, which is the only one that the child has.
    static ACROSS_FORK: Cell<Option<OpenSockets>> = const { Cell::new(None) };
}

pub fn let_go_at_every_fork(py: Python<'_>) -> PyResult<()> {
    let hooks = [
        ("before", wrap_pyfunction!(hold, py)?),
        ("after_in_parent", wrap_pyfunction!(release, py)?),
        ("after_in_child", wrap_pyfunction!(let_go, py)?),
    ];
    py.import("os")?.call_method("register_at_fork", (), Some(&hooks.into_py_dict(py)?))?;
    Ok(())
}

#[pyfunction]
fn hold(py: Python<'_>) {
    // Another thread that is forking needs the GIL before it can release the lock.
    py.detach(|| ACROSS_FORK.set(Some(OpenSockets::lock())));
}

#[pyfunction]
fn release() {
    ACROSS_FORK.set(None);
}

#[pyfunction]
fn let_go(py: Python<'_>) -> PyResult<()> {
    let inheritable = false;
    for descriptor in ACROSS_FORK.take().map(OpenSockets::disown).unwrap_or_default() {
        // It stays open, so that its number is not given to a file of the child's.
        let nothing = File::open("/dev/null")?;
        py.import("os")?.call_method1("dup2", (nothing.as_raw_fd(), descriptor, inheritable))?;
    }
    Ok(())
}
