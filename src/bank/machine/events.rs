//! Who has rewound or discarded what. An event is stored with its change, and outlasts the run.

use std::fmt::Display;

use itertools::Itertools;

use super::records::{Counter, Event, EventLog, Header};
use super::{Bank, Page, PageRequest, RunTransaction, system_time};
use crate::base::error::Result;
use crate::base::limits::EVENTS_PER_RING;
use crate::model::GeneratorState;
use crate::wire::pb;

#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    Reseed,
    SetState,
    DeleteGenerator,
    DeleteSnapshot,
    Restore,
    Resume,
    StartAfresh,
    DeleteRun,
    UndeleteRun,
    PurgeRun,
    RestoreBackup,
    SkipAhead,
}

/// A job may reseed at every step, which must not push out what was done to the whole run.
#[derive(Clone, Copy)]
enum Ring {
    Run,
    Generators,
}

/// A state's seed and offset.
#[derive(Clone, Copy)]
pub(super) struct Position(pub u64, pub u64);

impl RunTransaction<'_, '_> {
    /// Those that are numbered above `after`, oldest first.
    pub fn list_events(&self, after: u64) -> Result<Vec<pb::Event>> {
        let all = self.txn.scan::<Event>(&self.row)?.into_iter().map(|(_, it)| it.event);
        Ok(all.filter(|it| it.number > after).sorted_by_key(|it| it.number).collect())
    }

    /// What nobody has asked for, such as a check of a copy, leaves no event.
    pub(super) fn note(
        &mut self,
        action: Action,
        subject: impl Display,
        old: impl Display,
        new: impl Display,
    ) -> Result<()> {
        let Some(actor) = self.actor() else { return Ok(()) };
        let ring = match action {
            Action::Reseed | Action::SetState | Action::DeleteGenerator => Ring::Generators,
            _ => Ring::Run,
        };
        let event = pb::Event {
            number: 0,
            time: Some(system_time(self.now_ms).into()),
            actor: Some(actor),
            action: action.to_string().replace('_', " "),
            subject: subject.to_string(),
            old: old.to_string(),
            new: new.to_string(),
        };
        self.append_event(ring, event)
    }

    /// Notes a change to the whole run, with what the run was before and after.
    pub(super) fn noting<T>(
        &mut self,
        action: Action,
        subject: impl Display,
        change: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let old = self.outline()?;
        let outcome = change(self)?;
        self.note(action, subject, old, self.outline()?).map(|()| outcome)
    }

    /// Adds those that this server does not have already.
    pub(super) fn adopt_events(&mut self, source: &RunTransaction) -> Result<()> {
        let unnumbered = |event| pb::Event { number: 0, ..event };
        let known = self.list_events(0)?.into_iter().map(unnumbered).collect_vec();
        let brought = source.txn.scan::<Event>(&self.row)?.into_iter();
        for (mut rest, Event { event }) in brought.sorted_by_key(|(_, it)| it.event.number) {
            let ring =
                if rest.number()? == Ring::Run as u64 { Ring::Run } else { Ring::Generators };
            let event = unnumbered(event);
            if !known.contains(&event) {
                self.append_event(ring, event)?;
            }
        }
        Ok(())
    }

    fn append_event(&mut self, ring: Ring, event: pb::Event) -> Result<()> {
        let mut log = self.txn.get::<EventLog>(&self.row)?.unwrap_or_default();
        let count = match ring {
            Ring::Run => &mut log.run_events,
            Ring::Generators => &mut log.generator_events,
        };
        let row = self.row.number(ring as u64).number(*count % EVENTS_PER_RING);
        *count += 1;
        log.last_at_ms = self.now_ms;
        self.txn.put(&row, &Event { event: pb::Event { number: log.last_number(), ..event } });
        self.txn.put(&self.row, &log);
        Ok(())
    }

    fn outline(&self) -> Result<String> {
        let Some(header) = self.txn.get::<Header>(&self.row)? else { return Ok(String::new()) };
        let root_seed = self.seeding()?.root_seed.map(|it| format!("root seed {it}, "));
        Ok(format!("{}incarnation {}", root_seed.unwrap_or_default(), header.incarnation))
    }
}

impl Bank<'_> {
    pub fn list_event_logs(
        &self,
        request: &PageRequest,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Page<pb::EventLog>> {
        self.txn.page_of_runs::<EventLog>(request, is_wanted)?.try_map(|(run, log)| {
            let last_time = Some(system_time(log.last_at_ms).into());
            Ok(pb::EventLog { run, last_number: log.last_number(), last_time })
        })
    }
}

impl EventLog {
    fn last_number(&self) -> u64 {
        self.run_events + self.generator_events
    }
}

impl Display for Position {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "seed {} at offset {}", self.0, self.1)
    }
}

impl From<&Counter> for Position {
    fn from(counter: &Counter) -> Self {
        Self(counter.seed, counter.offset)
    }
}

impl From<&GeneratorState> for Position {
    fn from(state: &GeneratorState) -> Self {
        Self(state.seed(), state.offset())
    }
}

/// The first few of what may be thousands.
pub(super) fn abridged(positions: &[Position]) -> String {
    const SHOWN: usize = 4;
    let more = positions.len().saturating_sub(SHOWN);
    let shown = positions.iter().take(SHOWN).map(Position::to_string);
    shown.chain((more > 0).then(|| format!("and {more} more"))).join(", ")
}
