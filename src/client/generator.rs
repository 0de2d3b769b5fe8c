//! A handle on one generator, with the methods of Paddle's.

use std::sync::Arc;

use super::{Lease, Run};
use crate::base::error::Result;
use crate::model::{GeneratorId, GeneratorInfo, GeneratorState, Reservation, Reserve};
use crate::rng::Mt19937_64;
use crate::sample::{Randint, Sample, Shape};
use crate::wire::{pb, required};

/// Calls the server with a request about this generator.
macro_rules! call {
    ($self:ident, $request:ident { $($field:ident $(: $value:expr)?),* }) => {
        $self.run.caller.call(pb::$request {
            generator: Some($self.id().into()),
            $($field $(: $value)?,)*
            ..Default::default()
        })
    };
}

/// A handle on a hosted generator. It holds no state of its own.
#[derive(Clone, Debug)]
pub struct Generator {
    pub(super) run: Run,
    id: Arc<GeneratorId>,
}

impl Generator {
    pub(super) fn new(run: Run, id: GeneratorId) -> Self {
        Self { run, id: id.into() }
    }

    /// Which generator this is.
    pub fn id(&self) -> &GeneratorId {
        &self.id
    }

    /// A handle that acts on one state, without switching to it.
    #[must_use]
    pub fn at_state_index(&self, index: u32) -> Self {
        Self::new(self.run.clone(), self.id().clone().at_state_index(index))
    }

    /// Takes the next offsets. Concurrent calls on one [`Run`] share a message.
    ///
    /// If the future is dropped after the request has left, the range is taken all the same.
    /// Give it a key to be able to ask for it again.
    pub async fn reserve(&self, request: impl Into<Reserve>) -> Result<Reservation> {
        self.run.merger.reserve(self.id.clone(), request.into()).await
    }

    /// Borrows the state from the server, so that this process can reserve from memory.
    pub async fn lease(&self) -> Result<Lease> {
        Lease::acquire(self.clone()).await
    }

    /// [`reserve`](Self::reserve) in a call of its own, as a client in another language would make it.
    pub(crate) async fn reserve_alone(&self, request: Reserve) -> Result<Reservation> {
        let Reserve { count, alignment, key, existing_only, seed_bits } = request;
        let key = key.unwrap_or_default();
        let reply =
            call!(self, ReserveOffsetsRequest { count, alignment, key, existing_only, seed_bits });
        required(reply.await?.reservation, "reservation")?.try_into()
    }

    /// Frees the keys that start with `prefix`, and counts them. Asking for such a key
    /// afterwards is an error, never a new range.
    pub async fn retire_keys(&self, prefix: &str) -> Result<u64> {
        let reply = call!(self, RetireKeysRequest { prefix: prefix.to_owned() }).await?;
        required(reply.retired, "count")
    }

    /// Summarizes the generator.
    pub async fn info(&self) -> Result<GeneratorInfo> {
        required(call!(self, DescribeGeneratorRequest {}).await?.info, "generator")?.try_into()
    }

    /// Removes the generator with all its states and keys.
    pub async fn delete(&self) -> Result<()> {
        call!(self, DeleteGeneratorRequest {}).await.map(drop)
    }

    /// Sets the seed, zeroes the offset, reseeds the CPU engine and forgets the keys.
    pub async fn manual_seed(&self, seed: u64) -> Result<()> {
        call!(self, ManualSeedRequest { seed: Some(seed) }).await.map(drop)
    }

    /// Picks a seed of 53 random bits and reseeds the CPU engine. The offset and the keys stay.
    pub async fn seed(&self) -> Result<u64> {
        required(call!(self, SeedRequest {}).await?.seed, "seed")
    }

    /// The current seed.
    pub async fn initial_seed(&self) -> Result<u64> {
        required(call!(self, InitialSeedRequest {}).await?.seed, "seed")
    }

    /// Draws one raw value from the CPU engine.
    pub async fn random(&self) -> Result<u64> {
        required(self.random_many(1).await?.pop(), "value")
    }

    /// Draws 1 to 262,144 consecutive raw values from the CPU engine.
    pub async fn random_many(&self, count: u32) -> Result<Vec<u64>> {
        Ok(call!(self, RandomRequest { count: Some(count) }).await?.values)
    }

    /// Draws up to 2^30 values from the CPU engine, as `paddle.randint` does.
    ///
    /// The engine moves past all of them in one step. They are computed here, as the sample is
    /// read, so the size of the array costs the network nothing.
    pub async fn randint(&self, randint: Randint, shape: Shape) -> Result<Sample> {
        let reply =
            call!(self, ReserveRandintRequest { span: randint.span(), count: shape.count() });
        let engine: Mt19937_64 = required(reply.await?.cpu_engine, "engine")?.try_into()?;
        Ok(randint.sample(engine, shape))
    }

    /// Copies out the state.
    pub async fn get_state(&self) -> Result<GeneratorState> {
        required(call!(self, GetStateRequest {}).await?.state, "state")?.try_into()
    }

    /// Replaces the state and forgets the keys.
    pub async fn set_state(&self, state: &GeneratorState) -> Result<()> {
        call!(self, SetStateRequest { state: Some(state.into()) }).await.map(drop)
    }

    /// Adds `state`, or else a copy of the present one, switches to it and
    /// returns its index. The new state has no keys.
    pub async fn register_state_index(&self, state: Option<&GeneratorState>) -> Result<u32> {
        let reply = call!(self, RegisterStateIndexRequest { state: state.map(Into::into) }).await?;
        required(reply.state_index, "state index")
    }

    /// The index of the current state.
    pub async fn get_state_index(&self) -> Result<u32> {
        required(call!(self, GetStateIndexRequest {}).await?.state_index, "state index")
    }

    /// Switches to another state, for every caller. Unlike Paddle, refuses an unknown one at once.
    pub async fn set_state_index(&self, index: u32) -> Result<()> {
        call!(self, SetStateIndexRequest { state_index: Some(index) }).await.map(drop)
    }
}
