//! The three ways to reserve: one, a batch, and a message of a [stream](super::conversation).

use crate::bank::machine::RunTransaction;
use crate::base::blocking;
use crate::base::error::{Result, ensure};
use crate::base::limits::{BATCH_LENGTH, RANDOM_VALUES};
use crate::model::Reservation;
use crate::rng::SeedOrder;
use crate::wire::{generator_id, pb, required};

pub fn one(
    run: &mut RunTransaction,
    request: pb::ReserveOffsetsRequest,
) -> Result<pb::ReserveOffsetsResponse> {
    let pb::ReserveOffsetsRequest {
        generator,
        count,
        alignment,
        key,
        existing_only,
        seed_bits,
        ..
    } = request;
    let mut entry =
        pb::ReservationRequest { generator: None, count, alignment, key, existing_only, seed_bits };
    let range = run.reserve(&generator_id(generator)?, &entry.take_request())?;
    ensure!(
        seed_bits.is_none() || range.count <= RANDOM_VALUES.into(),
        LimitExceeded,
        "{} seeds are over the limit of {RANDOM_VALUES} for one reply",
        range.count
    );
    Ok(pb::ReserveOffsetsResponse { reservation: Some(range.into()), ..Default::default() })
}

/// After the commit, so that seeds neither hold up the run nor are stored for a retry.
pub async fn with_seeds(
    reply: pb::ReserveOffsetsResponse,
    bits: Option<u32>,
) -> Result<pb::ReserveOffsetsResponse> {
    let Some(bits) = bits else { return Ok(reply) };
    let range = Reservation::try_from(required(reply.reservation, "reservation")?)?;
    let seeds = blocking::run(move || range.seeds(bits)).await??;
    Ok(pb::ReserveOffsetsResponse { seeds, seeds_version: SeedOrder::VERSION, ..reply })
}

pub fn batch(
    run: &mut RunTransaction,
    request: pb::ReserveBatchRequest,
) -> Result<pb::ReserveBatchResponse> {
    let reservations = (reserve_each(run, request.requests)?.into_iter().enumerate())
        .map(|(i, outcome)| {
            outcome.map(Into::into).map_err(|cause| cause.within(format!("request {i}")))
        })
        .collect::<Result<_>>()?;
    Ok(pb::ReserveBatchResponse { reservations, ..Default::default() })
}

pub fn message(
    run: &mut RunTransaction,
    message: pb::ReserveStreamRequest,
) -> Result<pb::ReserveStreamResponse> {
    let outcomes = reserve_each(run, message.requests)?.into_iter();
    let results = outcomes.map(|outcome| outcome.map(Into::into).into()).collect();
    Ok(pb::ReserveStreamResponse { results, ..Default::default() })
}

/// Each request stands or falls by itself. Neighbours on one generator share its lookup.
fn reserve_each(
    run: &mut RunTransaction,
    mut requests: Vec<pb::ReservationRequest>,
) -> Result<Vec<Result<Reservation>>> {
    ensure!(
        (1..=BATCH_LENGTH).contains(&requests.len()),
        InvalidArgument,
        "got {} requests; send 1 to {BATCH_LENGTH} at a time, which is the limit",
        requests.len()
    );
    let mut outcomes = Vec::with_capacity(requests.len());
    for neighbours in requests.chunk_by_mut(|a, b| a.generator == b.generator) {
        let served = generator_id(neighbours[0].generator.take()).and_then(|id| {
            run.dispense(&id, |dispenser| {
                outcomes
                    .extend(neighbours.iter_mut().map(|it| dispenser.reserve(&it.take_request())));
            })
        });
        if let Err(refusal) = served {
            outcomes.extend(neighbours.iter().map(|_| Err(refusal.clone())));
        }
    }
    Ok(outcomes)
}
