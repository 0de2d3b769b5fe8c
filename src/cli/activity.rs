//! Who is using a run, as `run show` and `top` tell it.

use serde_json::{Value, json};

use super::output;
use crate::base::error::{ErrorKind, Result};
use crate::base::text::members;
use crate::client::Run;
use crate::wire::{generator_id, pb};

/// A server that is older than the call has nothing to tell.
pub async fn of(run: &Run) -> Result<pb::GetRunActivityResponse> {
    match run.call(pb::GetRunActivityRequest::default()).await {
        Err(cause) if cause.kind() == ErrorKind::Internal => Ok(Default::default()),
        outcome => outcome,
    }
}

pub fn client(client: &pb::ActiveClient) -> Value {
    let pb::Actor { name, address } = client.actor.clone().unwrap_or_default();
    json!({ "client": name, "address": address, "last_activity": output::timestamp(client.active_at) })
}

pub fn lease(lease: &pb::ActiveLease) -> Value {
    let pb::Actor { name, address } = lease.holder.clone().unwrap_or_default();
    let (start, mark) = (lease.start.to_string(), lease.mark.to_string());
    let fields = json!({ "holder": name, "address": address, "start": start, "mark": mark });
    output::about(generator_id(lease.generator.clone()).ok().as_ref(), fields)
}

pub fn wait(wait: &pb::Wait) -> Value {
    let missing = (0..wait.members).filter(|it| wait.arrived.binary_search(it).is_err());
    json!({
        "waiting": members(wait.arrived.iter().copied()),
        "in": wait.name,
        "for": members(missing),
        "since": output::timestamp(wait.since),
    })
}
