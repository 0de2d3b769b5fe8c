//! NVIDIA GPUs: finding them, and filling and summing arrays on them.
//!
//! The driver and NVRTC are loaded when first needed, so none of this needs CUDA to build. On a
//! machine without a driver there are simply no devices.

// Every call into CUDA is a call into C.
#![allow(unsafe_code)]

mod checksum;
mod compile;
mod device;
mod discovery;
mod portable;

#[doc(hidden)]
pub use checksum::Stretch;
use cudarc::driver::DriverError;
pub use device::{Buffer, Gpu};
pub use discovery::{GpuInfo, current_device, devices};

use crate::base::error::{Error, error};

/// Says what was being done when the driver failed.
fn failed_to(action: &str) -> impl Fn(DriverError) -> Error {
    move |cause| {
        let text = cause.error_string().map(|it| it.to_string_lossy()).unwrap_or_default();
        error!(Gpu, "cannot {action}: {text} ({:?})", cause.0)
    }
}
