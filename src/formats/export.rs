//! Writing hosted states for other libraries.

use itertools::Itertools;
use strum::{Display, EnumString, VariantNames};

use super::pickle::Writer;
use super::{native, paddle, torch, torch_save};
use crate::base::error::{Result, bail};
use crate::model::{DeviceState, GeneratorState};

/// A format for a hosted generator's state. It prints and parses as `state export` names it.
///
/// The torch formats have no CPU engine, and refuse an offset that is not a multiple of 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Format {
    /// seedbank's own.
    Json,
    /// The 16 bytes of a CUDA generator's state, for torch 2.1 and later.
    TorchCuda,
    /// The 816 bytes that torch 2.0 takes.
    #[strum(serialize = "torch-cuda-2.0")]
    TorchCudaPadded,
    /// The 16 bytes as a tensor, for `torch.load`.
    TorchSave,
    /// What Paddle 2's `str(state)` prints.
    PaddleText,
    /// For Paddle 3's `pickle.load` or `paddle.load`.
    PaddlePickle,
}

impl Format {
    /// The file for one state.
    pub fn export(self, state: &GeneratorState) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Json => native::write(&[state.clone().into()]),
            Self::TorchCuda => torch::write_cuda(state, torch::CUDA_BYTES)?,
            Self::TorchCudaPadded => torch::write_cuda(state, torch::PADDED_CUDA_BYTES)?,
            Self::TorchSave => torch_save::write(&[Self::TorchCuda.export(state)?], false),
            Self::PaddleText => paddle::to_text(state).into(),
            Self::PaddlePickle => Writer::pickle(|it| paddle::pickle(it, state)),
        })
    }

    /// The file for a list, as `torch.cuda.set_rng_state_all` and `paddle.set_rng_state` take.
    pub fn export_all(self, all: &[DeviceState]) -> Result<Vec<u8>> {
        let states = all.iter().map(|it| &it.state);
        Ok(match self {
            Self::Json => native::write(all),
            Self::TorchCuda | Self::TorchCudaPadded => {
                bail!(InvalidArgument, "{self} holds one state; a list needs torch-save")
            }
            Self::TorchSave => {
                let tensor = |DeviceState { device, state }: &DeviceState| {
                    let name = device.as_ref().map_or("a state".to_owned(), ToString::to_string);
                    Self::TorchCuda.export(state).map_err(|cause| cause.within(name))
                };
                torch_save::write(&all.iter().map(tensor).collect::<Result<Vec<_>>>()?, true)
            }
            Self::PaddleText => states.map(paddle::to_text).join("").into(),
            Self::PaddlePickle => Writer::pickle(|it| it.list(states, paddle::pickle)),
        })
    }

    pub(crate) fn has_cpu_engine(self) -> bool {
        matches!(self, Self::Json | Self::PaddleText | Self::PaddlePickle)
    }
}
