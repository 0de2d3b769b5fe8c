//! Compiling the kernels with NVRTC.

use std::ffi::CString;

use bytemuck::cast_vec;
use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::{Ptx, sys};

use crate::base::error::{Error, Result, ensure, error};

const SOURCE: &str =
    concat!(include_str!("fill.cu"), include_str!("checksum.cu"), include_str!("portable.cu"));
/// NVRTC 11.2 is the first that can make machine code and list what it can make it for.
const OLDEST_NVRTC: (i32, i32) = (11, 2);

/// Machine code if NVRTC knows the GPU, since a driver refuses PTX from an NVRTC newer than
/// itself. A GPU that is too new for NVRTC has a driver new enough to take PTX.
pub fn kernels((major, minor): (u32, u32), driver_version: i32) -> Result<Ptx> {
    let (nvrtc, driver) = (major_version()?, driver_version / 1000);
    let (architecture, known) =
        ((10 * major + minor) as i32, known_architectures().map_err(failed)?);
    ensure!(
        known.iter().any(|&it| it <= architecture),
        Gpu,
        "NVRTC {nvrtc} cannot compile for a GPU as old as sm_{architecture}; put an older NVRTC \
         first in LD_LIBRARY_PATH"
    );
    ensure!(
        nvrtc <= driver,
        Gpu,
        "a driver for CUDA {driver} cannot load what NVRTC {nvrtc} compiles; update the driver, or \
         put NVRTC {driver} first in LD_LIBRARY_PATH"
    );
    let is_known = known.contains(&architecture);
    let mut options = vec!["--std=c++17".to_owned()];
    options.extend(is_known.then(|| format!("--gpu-architecture=sm_{architecture}")));

    let source = CString::new(SOURCE).expect("the source has no NUL");
    let program = Program(result::create_program(&source, Some(c"fill.cu")).map_err(failed)?);
    program.compile(&options)?;
    if is_known { program.cubin() } else { program.ptx() }.map(Ptx::from_binary).map_err(failed)
}

fn major_version() -> Result<i32> {
    ensure!(
        // SAFETY: loading runs the initializers of NVIDIA's library, as in any CUDA program.
        unsafe { sys::is_culib_present() },
        Gpu,
        "cannot find NVRTC; install the CUDA toolkit, or the wheel nvidia-cuda-nvrtc for CUDA 13 or \
         nvidia-cuda-nvrtc-cu12 for CUDA 12, and put its lib folder in LD_LIBRARY_PATH. CUDA 11's \
         libnvrtc.so.11.2 needs a link named libnvrtc.so"
    );
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the pointers are to live integers.
    unsafe { sys::nvrtcVersion(&raw mut major, &raw mut minor) }.result().map_err(failed)?;
    ensure!(
        (major, minor) >= OLDEST_NVRTC,
        Gpu,
        "NVRTC is version {major}.{minor}, and seedbank needs 11.2 or later"
    );
    Ok(major)
}

fn known_architectures() -> Result<Vec<i32>, NvrtcError> {
    let mut count = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::nvrtcGetNumSupportedArchs(&raw mut count) }.result()?;
    let mut architectures = vec![0; count as usize];
    // SAFETY: there is room for as many as NVRTC has just said it will write.
    unsafe { sys::nvrtcGetSupportedArchs(architectures.as_mut_ptr()) }.result()?;
    Ok(architectures)
}

fn failed(cause: NvrtcError) -> Error {
    error!(Gpu, "cannot compile the fill kernel: {:?}", cause.0)
}

/// Holds a handle that came from NVRTC and stays valid until this is dropped.
struct Program(sys::nvrtcProgram);

impl Program {
    fn compile(&self, options: &[String]) -> Result<()> {
        // SAFETY: the handle is valid.
        unsafe { result::compile_program(self.0, options) }.map_err(|cause| {
            // SAFETY: the handle is valid.
            let log = cast_vec(unsafe { result::get_program_log(self.0) }.unwrap_or_default());
            let log = String::from_utf8_lossy(&log);
            error!(Gpu, "{}: {}", failed(cause), log.trim_end_matches(['\0', '\n']))
        })
    }

    fn cubin(&self) -> Result<Vec<u8>, NvrtcError> {
        let mut length = 0;
        // SAFETY: the handle is valid, and the pointer is to a live integer.
        unsafe { sys::nvrtcGetCUBINSize(self.0, &raw mut length) }.result()?;
        let mut cubin = vec![0_u8; length];
        // SAFETY: the handle is valid, and there is room for the length just given.
        unsafe { sys::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast()) }.result()?;
        Ok(cubin)
    }

    /// With the NUL that the driver needs at its end.
    fn ptx(&self) -> Result<Vec<u8>, NvrtcError> {
        // SAFETY: the handle is valid.
        unsafe { result::get_ptx(self.0) }.map(cast_vec)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the handle is valid, and is not used again.
        _ = unsafe { result::destroy_program(self.0) };
    }
}
