//! Picking the states that a command wants out of a file that may hold many.

use std::path::PathBuf;

use itertools::Itertools;

use super::output::to_stderr;
use crate::error::{Error, Result, error};
use crate::formats::SavedState;
use crate::model::{DeviceState, GeneratorState};
use crate::text::abridge;

pub struct StateFile {
    pub file: PathBuf,
    /// A state's entry, or that of a list or dict around some.
    pub entry: Option<String>,
}

impl StateFile {
    pub fn generator_state(&self) -> Result<GeneratorState> {
        Ok(self.one(SavedState::to_device_state)?.state)
    }

    /// The only state that `convert` accepts.
    pub fn one<T>(&self, convert: impl Fn(&SavedState) -> Result<T>) -> Result<T> {
        let mut usable = self.usable(convert)?;
        if usable.len() > 1 {
            return Err(self.ambiguous(&usable, "and a generator takes 1"));
        }
        Ok(self.announce(usable.remove(0)))
    }

    /// The states of one list. From several, some would land on devices that they are not for.
    pub fn device_states(&self) -> Result<Vec<DeviceState>> {
        let usable = self.usable(SavedState::to_device_state)?;
        let list_of = |state: &SavedState| {
            state.entry().strip_suffix(']').and_then(|it| Some(it.rsplit_once('[')?.0.to_owned()))
        };
        let lists = usable.iter().map(|(state, _)| list_of(state)).dedup().collect_vec();
        if usable.len() > 1 && !matches!(lists.as_slice(), [Some(_)]) {
            return Err(self.ambiguous(&usable, "which are not one list"));
        }
        Ok(usable.into_iter().map(|it| self.announce(it)).collect())
    }

    /// One or more.
    fn usable<T>(
        &self,
        convert: impl Fn(&SavedState) -> Result<T>,
    ) -> Result<Vec<(SavedState, T)>> {
        let all = SavedState::load(&self.file)?;
        let (usable, refusals): (Vec<_>, Vec<_>) = (all.iter().filter(|it| self.selects(it)))
            .map(|state| convert(state).map(|converted| (state.clone(), converted)))
            .partition_result();
        if !usable.is_empty() {
            return Ok(usable);
        }
        let cause = refusals.into_iter().next().unwrap_or_else(|| {
            let entry = self.entry.as_deref().unwrap_or_default();
            error!(InvalidArgument, "it has no state at {entry:?}, only at {}", entries(&all))
        });
        Err(cause.within(self.file.display()))
    }

    fn selects(&self, state: &SavedState) -> bool {
        let Some(wanted) = &self.entry else { return true };
        let rest = state.entry().strip_prefix(wanted);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    }

    fn announce<T>(&self, (state, converted): (SavedState, T)) -> T {
        if state.lacks_cpu_position() {
            to_stderr(format_args!(
                "warning: {}: a Paddle state of 3 fields has no CPU position, so its CPU engine \
                 starts again from the seed",
                self.file.display()
            ));
        }
        converted
    }

    fn ambiguous<T>(&self, usable: &[(SavedState, T)], problem: &str) -> Error {
        error!(
            InvalidArgument,
            "{} holds {} states, {problem}; pick with --entry from {}",
            self.file.display(),
            usable.len(),
            entries(usable.iter().map(|(state, _)| state))
        )
    }
}

fn entries<'a>(states: impl IntoIterator<Item = &'a SavedState>) -> String {
    abridge(&states.into_iter().map(|it| format!("{:?}", it.entry())).join(", ")).into_owned()
}
