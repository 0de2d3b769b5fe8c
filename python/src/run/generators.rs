//! What acts on hosted generators.

use pyo3::prelude::*;
use seedbank::sample::{Randint, Shape};
use seedbank::{DeviceSet, Generator, GeneratorInfo, Reservation, Reserve};

use super::Run;
use crate::error::{Result, named};
use crate::process::wait;
use crate::sample::{Array, array};
use crate::state::{Id, State};

#[derive(FromPyObject)]
struct Request(u64, u32, Option<String>, bool, Option<u32>);

type Range = (u64, u64, u64);

#[derive(IntoPyObject)]
struct Info {
    name: Option<String>,
    device: Option<String>,
    node: Option<String>,
    seed: u64,
    offset: u64,
    state_index: u32,
    state_count: u32,
    key_count: u64,
}

#[pymethods]
impl Run {
    fn create_generator(
        &self,
        py: Python<'_>,
        name: &str,
        seed: u64,
        exist_ok: bool,
    ) -> Result<()> {
        let run = self.run(py)?;
        match exist_ok {
            true => wait(py, run.ensure_random_seed_generator(name, seed)).map(drop),
            false => wait(py, run.set_random_seed_generator(name, seed)).map(drop),
        }
    }

    fn list_generators(&self, py: Python<'_>) -> Result<Vec<Info>> {
        Ok(wait(py, self.run(py)?.list_generators())?.into_iter().map(Info::from).collect())
    }

    fn info(&self, py: Python<'_>, id: Id) -> Result<Info> {
        wait(py, self.generator(py, id)?.info()).map(Info::from)
    }

    fn delete_generator(&self, py: Python<'_>, id: Id) -> Result<()> {
        wait(py, self.generator(py, id)?.delete())
    }

    fn reserve(&self, py: Python<'_>, id: Id, request: Request) -> Result<Range> {
        wait(py, self.generator(py, id)?.reserve(request)).map(range)
    }

    fn reserve_batch(&self, py: Python<'_>, id: Id, requests: Vec<Request>) -> Result<Vec<Range>> {
        let id = id.parse()?;
        let requests = requests.into_iter().map(|request| (id.clone(), request.into()));
        Ok(wait(py, self.run(py)?.reserve_batch(requests))?.into_iter().map(range).collect())
    }

    fn retire_keys(&self, py: Python<'_>, id: Id, prefix: &str) -> Result<u64> {
        wait(py, self.generator(py, id)?.retire_keys(prefix))
    }

    fn manual_seed(&self, py: Python<'_>, id: Id, seed: u64) -> Result<()> {
        wait(py, self.generator(py, id)?.manual_seed(seed))
    }

    fn seed(&self, py: Python<'_>, id: Id) -> Result<u64> {
        wait(py, self.generator(py, id)?.seed())
    }

    fn random(&self, py: Python<'_>, id: Id) -> Result<u64> {
        wait(py, self.generator(py, id)?.random())
    }

    fn randint<'py>(
        &self,
        py: Python<'py>,
        id: Id,
        bounds: (i128, i128),
        shape: Vec<i64>,
        dtype: &str,
    ) -> Result<Array<'py>> {
        let (dtype, shape, generator) =
            (named("dtype", dtype)?, Shape::new(shape)?, self.generator(py, id)?);
        let randint = Randint::new(bounds.0, bounds.1, dtype)?;
        array(py, shape.count(), dtype, || wait(py, generator.randint(randint, shape)))
    }

    fn get_state(&self, py: Python<'_>, id: Id) -> Result<State> {
        wait(py, self.generator(py, id)?.get_state()).map(State::from)
    }

    fn set_state(&self, py: Python<'_>, id: Id, state: State) -> Result<()> {
        wait(py, self.generator(py, id)?.set_state(&state.parse()?))
    }

    fn register_state_index(&self, py: Python<'_>, id: Id, state: Option<State>) -> Result<u32> {
        let state = state.map(State::parse).transpose()?;
        wait(py, self.generator(py, id)?.register_state_index(state.as_ref()))
    }

    fn set_state_index(&self, py: Python<'_>, id: Id, index: u32) -> Result<()> {
        wait(py, self.generator(py, id)?.set_state_index(index))
    }

    fn declare_devices(&self, py: Python<'_>, node: &str, gpus: Option<u32>) -> Result<()> {
        let run = self.run(py)?;
        match gpus {
            Some(count) => wait(py, run.declare_devices(node, &[("cuda", count)])),
            None => wait(py, run.declare_local_devices(node)),
        }
    }

    fn get_gpu_states(&self, py: Python<'_>, node: &str) -> Result<Vec<State>> {
        let states = wait(py, self.run(py)?.get_rng_state_all(&gpus_of(node)?))?;
        Ok(states.into_iter().map(|it| it.state.into()).collect())
    }

    fn set_gpu_states(&self, py: Python<'_>, node: &str, states: Vec<State>) -> Result<()> {
        let states: Vec<_> =
            states.into_iter().map(|it| it.parse().map(Into::into)).collect::<Result<_>>()?;
        wait(py, self.run(py)?.set_rng_state_all(&gpus_of(node)?, &states))
    }

    fn seed_gpus(&self, py: Python<'_>, node: &str, seed: Option<u64>) -> Result<()> {
        let (run, gpus) = (self.run(py)?, gpus_of(node)?);
        match seed {
            Some(seed) => wait(py, run.manual_seed_all(&gpus, seed)).map(drop),
            None => wait(py, run.seed_all(&gpus)).map(drop),
        }
    }
}

impl Run {
    pub(super) fn generator(&self, py: Python<'_>, id: Id) -> Result<Generator> {
        Ok(self.run(py)?.generator(id.parse()?))
    }
}

impl From<Request> for Reserve {
    fn from(Request(count, alignment, key, existing_only, seed_bits): Request) -> Self {
        let request = key.into_iter().fold(Self::new(count).alignment(alignment), Self::key);
        let request = seed_bits.into_iter().fold(request, Self::seed_bits);
        if existing_only { request.existing_only() } else { request }
    }
}

impl From<GeneratorInfo> for Info {
    fn from(info: GeneratorInfo) -> Self {
        let GeneratorInfo { id, seed, offset, state_index, state_count, key_count, .. } = info;
        let device = id.device().map(|it| format!("{}:{}", it.device_type(), it.index()));
        let (name, node) = (id.name().map(Into::into), id.device().map(|it| it.node().into()));
        Self { name, device, node, seed, offset, state_index, state_count, key_count }
    }
}

fn range(reservation: Reservation) -> Range {
    (reservation.seed, reservation.offset, reservation.count)
}

fn gpus_of(node: &str) -> Result<DeviceSet> {
    Ok(DeviceSet::of_type("cuda")?.on_node(node)?)
}
