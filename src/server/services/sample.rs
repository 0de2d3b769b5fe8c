//! `SampleService`. The committer only moves engines; values are computed elsewhere, as fast
//! as the caller reads them.

use futures_util::stream::{self, Stream};
use tonic::{Request, Response};

use super::Service;
use super::download::{Download, download};
use crate::bank::machine::RunTransaction;
use crate::base::error::{ErrorKind, Result, bail, ensure};
use crate::base::{blocking, entropy};
use crate::model::{Device, GeneratorId};
use crate::rng::{MinstdRand, Mt19937_64};
use crate::sample::{
    Dtype, Element, Randint, RandomState, Sample, Shape, numpy_seed, skip_randint,
};
use crate::server::access::Role;
use crate::server::calls::{Answer, Call};
use crate::server::committer::Pace;
use crate::wire::pb::sample_service_server::SampleService;
use crate::wire::pb::{self, randint::Source, sample_request::Draw};
use crate::wire::{generator_id, required};

const MESSAGE_VALUES: usize = 1 << 15;
/// What a stream counts as holding: a few messages, and the part that they are cut from.
const SAMPLE_BYTES: usize = 4 << 20;
/// Skipping this many values takes the committer about as long as one sync.
const QUICK_SKIP: u64 = 1 << 16;
/// Some 15 ms. A longer draw that loses a race for its engine is rehearsed again.
const LONGEST_SKIP: u64 = 1 << 22;

#[tonic::async_trait]
impl SampleService for Service {
    type SampleStream = Download<pb::SampleResponse>;

    async fn sample(&self, request: Request<pb::SampleRequest>) -> Answer<Self::SampleStream> {
        let (call, request) = self.calls.accept(request);
        let share = call.origin.link.held_bytes.take(SAMPLE_BYTES)?;
        let (sample, first) = start_sample(&call, request).await?;
        Ok(Response::new(download(messages(sample, first), share)))
    }

    async fn reserve_randint(
        &self,
        request: Request<pb::ReserveRandintRequest>,
    ) -> Answer<pb::ReserveRandintResponse> {
        let (call, request) = self.calls.accept(request);
        Ok(Response::new(move_engine(&call, request).await?))
    }
}

/// The array, and its first message without any values.
async fn start_sample(
    call: &Call,
    request: pb::SampleRequest,
) -> Result<(Sample, pb::SampleResponse)> {
    let pb::SampleRequest { run, incarnation, shape, draw, call_id } = request;
    let shape: Shape = required(shape, "shape")?.try_into()?;
    let draw = required(draw, "draw (randint, random_state or gaussian)")?;
    let (sample, seed, incarnation) = if let Draw::Randint(randint) = &draw
        && let Some(generator) = hosted_source(randint)?
    {
        let range = randint.range()?;
        let (generator, span, count) = (Some(generator), range.span(), shape.count());
        let request =
            pb::ReserveRandintRequest { run, incarnation, generator, span, count, call_id };
        let reply = move_engine(call, request).await?;
        let engine: Mt19937_64 = required(reply.cpu_engine, "engine")?.try_into()?;
        (range.sample(engine, shape), None, reply.incarnation)
    } else {
        let (sample, seed) = seeded_sample(&draw, shape)?;
        let check = move |run: &mut RunTransaction| run.command(incarnation, |it| it.incarnation());
        (sample, Some(seed), call.on_run(Pace::Quick, &run, check).await?)
    };
    let dtype = pb::Dtype::from(sample.dtype()).into();
    Ok((sample, pb::SampleResponse { incarnation, dtype, seed, ..Default::default() }))
}

async fn move_engine(
    call: &Call,
    request: pb::ReserveRandintRequest,
) -> Result<pb::ReserveRandintResponse> {
    let (count, name) = (request.count, &call.origin.principal.name);
    ensure!(
        call.origin.principal.role > Role::Reader,
        PermissionDenied,
        "drawing from a hosted generator needs the role worker, and the token {name:?} has the role reader"
    );
    Randint::check_hosted(count)?;
    loop {
        // If this fails, the command will too, unless it is a retry whose outcome is remembered.
        let precomputed = match count > QUICK_SKIP {
            true => precompute_skip(call, request.clone()).await.ok(),
            false => None,
        };
        let was_precomputed = precomputed.is_some();
        let command = |run: &mut RunTransaction, request| skip(run, request, precomputed);
        match call.command(Pace::Slow, request.clone(), command).await {
            Err(cause) if was_precomputed && cause.kind() == ErrorKind::Overloaded => {}
            outcome => return outcome,
        }
    }
}

fn skip(
    run: &mut RunTransaction,
    request: pb::ReserveRandintRequest,
    precomputed: Option<(Mt19937_64, Mt19937_64)>,
) -> Result<pb::ReserveRandintResponse> {
    run.draw(&generator_id(request.generator)?, |engine| {
        let cpu_engine = Some((&*engine).into());
        match precomputed {
            Some((before, after)) if before == *engine => *engine = after,
            _ if request.count <= LONGEST_SKIP => skip_randint(engine, request.span, request.count),
            _ => bail!(Overloaded, "another call drew from the generator first"),
        }
        Ok(pb::ReserveRandintResponse { cpu_engine, ..Default::default() })
    })?
}

/// The engine before and after a long draw, worked out where it holds up no other call. It is
/// of no use if someone else moves the engine meanwhile.
async fn precompute_skip(
    call: &Call,
    request: pb::ReserveRandintRequest,
) -> Result<(Mt19937_64, Mt19937_64)> {
    let pb::ReserveRandintRequest { run, incarnation, generator, span, count, .. } = request;
    let read = move |run: &mut RunTransaction| {
        run.command(incarnation, |run| run.get_state(&generator_id(generator)?))
    };
    let before = call.on_run(Pace::Quick, &run, read).await?.cpu_engine();
    blocking::run(move || {
        let mut after = before.clone();
        skip_randint(&mut after, span, count);
        (before, after)
    })
    .await
}

fn hosted_source(randint: &pb::Randint) -> Result<Option<pb::GeneratorId>> {
    let is_minstd = randint.is_minstd()?;
    Ok(match &randint.source {
        Some(Source::Generator(generator)) => {
            ensure!(
                !is_minstd,
                InvalidArgument,
                "a hosted generator is an mt19937_64; minstd needs a seed"
            );
            Some(generator.clone())
        }
        None | Some(Source::Seed(0)) if !is_minstd => {
            Some((&GeneratorId::from(Device::new("cpu", 0)?)).into())
        }
        _ => None,
    })
}

/// For a draw that has no hosted source. Also returns the seed, which may have been left open.
fn seeded_sample(draw: &Draw, shape: Shape) -> Result<(Sample, u64)> {
    match draw {
        Draw::Randint(randint) => {
            let seed = match randint.source {
                Some(Source::Seed(seed @ 1..)) => seed,
                _ => entropy::next_u32().max(1).into(),
            };
            let sample = match randint.is_minstd()? {
                true => randint.range()?.sample(MinstdRand::from_seed(seed), shape),
                false => randint.range()?.sample_seeded(seed, shape),
            };
            Ok((sample, seed))
        }
        Draw::RandomState(draw) => {
            let (seed, (function, miu, sigma)) = (required(draw.seed, "seed")?, draw.call()?);
            let state = RandomState::from_seed(numpy_seed(seed)?);
            Ok((state.into_sample(function, miu, sigma, shape)?, seed))
        }
        Draw::Gaussian(draw) => {
            let seed = draw.seed.map_or_else(|| Ok(entropy::next_u32()), numpy_seed)?;
            Ok((draw.with_seed(seed)?.sample(shape)?, seed.into()))
        }
    }
}

fn messages(
    sample: Sample,
    first: pb::SampleResponse,
) -> impl Stream<Item = Result<pb::SampleResponse>> {
    let next = async |state: Option<(Sample, pb::SampleResponse)>| -> Result<_> {
        let Some((mut sample, mut message)) = state else { return Ok(None) };
        blocking::run(move || {
            match sample.dtype() {
                Dtype::Int32 => message.integers = widened::<i32, _>(&mut sample)?,
                Dtype::Uint32 => message.integers = widened::<u32, _>(&mut sample)?,
                Dtype::Int64 => message.integers = widened::<i64, _>(&mut sample)?,
                Dtype::Float32 => message.floats = widened::<f32, _>(&mut sample)?,
                Dtype::Float64 => message.floats = widened::<f64, _>(&mut sample)?,
            }
            let blank =
                pb::SampleResponse { incarnation: message.incarnation, ..Default::default() };
            Ok(Some((message, (sample.remaining() > 0).then_some((sample, blank)))))
        })
        .await?
    };
    stream::try_unfold(Some((sample, first)), next)
}

fn widened<T: Element + Default, Wide: From<T>>(sample: &mut Sample) -> Result<Vec<Wide>> {
    let mut values = vec![T::default(); sample.remaining().min(MESSAGE_VALUES as u64) as usize];
    sample.read(&mut values)?;
    Ok(values.into_iter().map(Wide::from).collect())
}
