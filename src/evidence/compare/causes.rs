//! Which of a step's differences is the cause of the others. `docs/diff.md` lists the sources.

use strum::IntoStaticStr;

use super::DiffPoint;
use crate::model::source;

/// In the order in which one leads to the next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Cause {
    Seed,
    Data,
    Draws,
    Forward,
    Gradients,
    Weights,
    Buffers,
    /// The model's or the optimizer's, between two steps.
    State,
    /// One of the job's own, which counts from when it was made.
    Record,
}

/// The records that have one source, and the same first text in their paths.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    pub cause: Cause,
    pub name: String,
    pub source: String,
}

pub struct Mismatch {
    pub point: DiffPoint,
    pub stream: Stream,
    /// Less for a stream that began earlier in the step.
    pub stream_order: u64,
    pub made_at_ns: u64,
    /// Absent where only digests were compared.
    pub details: Option<[String; 2]>,
}

impl Stream {
    pub fn new(name: &str, source: &str) -> Self {
        let source = if source.starts_with("key \"") { "key" } else { source };
        let cause = match source {
            source::DATA => Cause::Data,
            source::SCOPE | "key" | source::TRACED_DRAWS => Cause::Draws,
            source::LOSS | source::TRACED_OUTPUT => Cause::Forward,
            source::GRADIENT | source::TRACED_BACKWARD => Cause::Gradients,
            source::WEIGHT => Cause::Weights,
            source::BUFFER => Cause::Buffers,
            source::START_STATE | source::CHECKPOINT_STATE | source::END_STATE => Cause::State,
            _ => Cause::Record,
        };
        Self { cause, name: name.to_owned(), source: source.to_owned() }
    }

    pub fn is_trace(&self) -> bool {
        self.cause != Cause::Record && self.source.starts_with("trace/")
    }

    /// Two equal jobs may trace, save and stop at different steps, and older records lack buffers.
    pub fn is_optional(&self) -> bool {
        self.is_trace() || matches!(self.cause, Cause::Buffers | Cause::State)
    }

    pub fn is_of_parameters(&self) -> bool {
        matches!(self.cause, Cause::Gradients | Cause::Weights | Cause::Buffers) && !self.is_trace()
    }
}

impl Mismatch {
    pub fn of_digests(point: DiffPoint, stream: Stream, stream_order: u64) -> Self {
        Self { point, stream, stream_order, made_at_ns: 0, details: None }
    }

    /// The slot, or a parameter's place in the model.
    pub fn number(&self) -> Option<i128> {
        self.point.path.integers().nth(1)
    }

    /// The first that differs in a trace of `slot`, or if there is no slot, of any.
    pub fn first_traced(all: &[Self], slot: Option<i128>) -> Option<&Self> {
        let traced = all.iter().filter(|it| it.stream.is_trace());
        let in_slot = traced.filter(|it| slot.is_none() || it.number() == slot);
        in_slot.min_by_key(|it| (it.number(), it.made_at_ns))
    }

    /// Ranks work side by side, so their records go by slot and only then by time.
    fn place(&self) -> impl Ord {
        // The backward pass reaches the last parameter first, and a fault spreads from there.
        let sign = if self.stream.is_of_parameters() { -1 } else { 1 };
        let number = self.number().map(|it| sign * it);
        (self.stream_order, &self.stream.name, number, self.made_at_ns, &self.point)
    }
}

/// Where `is_thinned`, a state that differs is more likely the effect of a step without a record.
pub fn first(all: &[Mismatch], is_thinned: bool) -> Option<&Mismatch> {
    let untraced = all.iter().filter(|it| !it.stream.is_trace());
    let (own, ours): (Vec<_>, Vec<_>) = untraced.partition(|it| it.stream.cause == Cause::Record);
    // What the steps before have left comes first. The start follows from the seed, as they do.
    let is_left = |it: &Mismatch| {
        it.stream.cause == Cause::State && it.stream.source != source::START_STATE && !is_thinned
    };
    let ours = ours.into_iter().min_by_key(|&it| (!is_left(it), it.stream.cause, it.place()));
    let own = own.into_iter().min_by_key(|&it| it.place());
    let earlier = ours.into_iter().chain(own).min_by_key(|it| it.stream_order);
    earlier.or_else(|| Mismatch::first_traced(all, None))
}
