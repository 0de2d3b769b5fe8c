//! What a comparison has found so far.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use itertools::Itertools;

use super::{Cause, DiffPoint, Ending, Mismatch, Stream, THINNING, Totals, by_place, causes};
use crate::model::source::ENVIRONMENT;
use crate::model::{AuditRecord, ScopePath};
use crate::rng::PathElement;
use crate::wire::pb::{AuditStep, AuditStream};

#[derive(Default)]
pub struct Comparison {
    pub totals: Totals,
    /// Whether there may be more differences than were counted.
    pub is_estimate: bool,
    /// All those of the first step that has any.
    pub mismatches: Vec<Mismatch>,
    pub streams: BTreeMap<Stream, Tally>,
    pub root_seeds: [u64; 2],
    /// As they were when each job last started before that step.
    pub environments: [BTreeMap<String, String>; 2],
    pub endings: [Ending; 2],
}

#[derive(Default)]
pub struct Tally {
    pub compared: StepCount,
    pub different: StepCount,
    pub gaps: StepCount,
}

/// Of steps that come in order, each perhaps several times.
#[derive(Default)]
pub struct StepCount {
    pub count: u64,
    pub first: Option<i128>,
    pub last: Option<Option<i128>>,
}

impl Comparison {
    pub fn first(&self) -> Option<&Mismatch> {
        causes::first(&self.mismatches, self.is_thinned())
    }

    /// Whether either job has left steps unrecorded on purpose.
    pub fn is_thinned(&self) -> bool {
        self.environments.iter().any(|it| it.get(THINNING).is_some_and(|every| every != "1"))
    }

    /// Whether a step's records would tell more than its digests do.
    pub(super) fn needs_records(&self, digests: &[AuditStep; 2], is_spent: bool) -> bool {
        // Streams that share one entry have no source.
        let is_crowded = digests.iter().flat_map(|it| &it.streams).any(|it| it.source.is_empty());
        let tells_more = |(either, pair): (&AuditStream, [Option<&AuditStream>; 2])| match pair {
            [Some(left), Some(right)] => left.sum != right.sum && !is_spent,
            _ if Stream::new("", &either.source).is_optional() => false,
            _ => self.totals.first_gap.is_none() || (is_crowded && !is_spent),
        };
        digests.iter().all(|it| !it.folded) && paired(digests).any(tells_more)
    }

    pub(super) fn note_digests(&mut self, step: Option<i128>, digests: &[AuditStep; 2]) {
        for (AuditStream { name, source, order, .. }, pair) in paired(digests) {
            let stream = Stream::new(name, source);
            let records = pair.iter().flatten().map(|it| it.records.into()).max().unwrap_or(0);
            let point = || {
                let elements = [Some(name.as_str().into()), step.map(PathElement::Integer)];
                let [left, right] = pair.map(|it| it.map(|it| format!("digest {:016x}", it.sum)));
                let path = ScopePath::unchecked(&elements.into_iter().flatten().collect_vec());
                DiffPoint { path, source: source.clone(), left, right }
            };
            match pair {
                [Some(left), Some(right)] if left.sum == right.sum => {
                    let evidence = left.records.saturating_sub(left.blank_records);
                    self.note_equal(stream, step, evidence.into());
                }
                // With other records in each, two sums say nothing of those that they share.
                [Some(left), Some(right)]
                    if left.records == right.records && !source.is_empty() =>
                {
                    self.is_estimate |= records > 1;
                    let mismatch = Mismatch::of_digests(point(), stream, *order);
                    self.note_difference(mismatch, records);
                }
                [Some(_), Some(_)] if stream.cause == Cause::State => {
                    self.note_difference(Mismatch::of_digests(point(), stream, *order), records);
                }
                _ => self.note_gap(stream, point, step, records),
            }
        }
    }

    /// For sums that differ although no record does: half a checksum has hidden the difference, or
    /// one state has a tensor that the other lacks.
    pub(super) fn note_unexplained(&mut self, step: Option<i128>, digests: &[AuditStep; 2]) {
        let mut left_over = [AuditStep::default(), AuditStep::default()];
        for (either, pair) in paired(digests) {
            let stream = Stream::new(&either.name, &either.source);
            let is_noted =
                self.streams.get(&stream).is_some_and(|it| it.different.last == Some(step));
            if let [Some(left), Some(right)] = pair
                && (stream.cause == Cause::State
                    || (stream.is_of_parameters() && left.records == right.records))
                && left.sum != right.sum
                && !is_noted
                && self.streams.get(&stream).is_none_or(|it| it.gaps.last != Some(step))
            {
                left_over[0].streams.push(left.clone());
                left_over[1].streams.push(right.clone());
            }
        }
        self.note_digests(step, &left_over);
    }

    /// Takes records in their order. `digest` says in which order the left run began its streams.
    pub fn note_records(
        &mut self,
        left: Vec<AuditRecord>,
        right: Vec<AuditRecord>,
        digest: &AuditStep,
    ) {
        for pair in left.into_iter().merge_join_by(right, by_place) {
            let (left, right) = pair.left_and_right();
            let either = left.as_ref().or(right.as_ref()).expect("a pair has one or both");
            let AuditRecord { path, source, made_at_ns, .. } = either;
            let stream = Stream::new(path.texts().next().unwrap_or_default(), source);
            let point = |[left, right]: [Option<String>; 2]| DiffPoint {
                path: path.clone(),
                source: source.clone(),
                left,
                right,
            };
            let shown = |record: &AuditRecord| record.fingerprints.join(" | ");
            match (&left, &right) {
                _ if source == ENVIRONMENT => {}
                (Some(left), Some(right)) => {
                    let sides = as_compared(&stream, [left, right].map(shown));
                    if sides[0] == sides[1] {
                        self.note_equal(stream, path.step(), u64::from(!left.is_blank()));
                        continue;
                    }
                    let own = find(digest, &stream.name, source);
                    let mismatch = Mismatch {
                        point: point(sides.map(Some)),
                        stream_order: own.map_or(*made_at_ns, |it| it.order),
                        stream,
                        made_at_ns: *made_at_ns,
                        details: Some([left.detail.clone(), right.detail.clone()]),
                    };
                    self.note_difference(mismatch, 1);
                }
                _ => {
                    let point = || point([&left, &right].map(|it| it.as_ref().map(shown)));
                    self.note_gap(stream, point, path.step(), 1);
                }
            }
        }
    }

    fn note_equal(&mut self, stream: Stream, step: Option<i128>, records: u64) {
        self.totals.compared += records;
        if records > 0 {
            self.streams.entry(stream).or_default().compared.note(step);
        }
    }

    fn note_difference(&mut self, mismatch: Mismatch, among_records: u64) {
        let step = mismatch.point.path.step();
        self.totals.compared += among_records;
        self.totals.differences += 1;
        let tally = self.streams.entry(mismatch.stream.clone()).or_default();
        tally.compared.note(step);
        tally.different.note(step);
        match self.mismatches.first().map(|first| step.cmp(&first.point.path.step())) {
            Some(Ordering::Greater) => {}
            Some(Ordering::Equal) => self.mismatches.push(mismatch),
            Some(Ordering::Less) | None => self.mismatches = vec![mismatch],
        }
    }

    fn note_gap(
        &mut self,
        stream: Stream,
        point: impl FnOnce() -> DiffPoint,
        step: Option<i128>,
        records: u64,
    ) {
        if stream.is_optional() {
            return;
        }
        self.totals.gaps += records;
        self.streams.entry(stream).or_default().gaps.note(step);
        let first = &mut self.totals.first_gap;
        if first.as_ref().is_none_or(|it| step <= it.path.step()) {
            *first = first.take().into_iter().chain([point()]).min();
        }
    }
}

impl StepCount {
    fn note(&mut self, step: Option<i128>) {
        self.first = if self.count == 0 { step } else { self.first.min(step) };
        self.count += u64::from(self.last.replace(step) != Some(step));
    }
}

/// Each stream that either run has in a step, with what both have of it.
fn paired(
    digests: &[AuditStep; 2],
) -> impl Iterator<Item = (&AuditStream, [Option<&AuditStream>; 2])> {
    let [left, right] = digests;
    let in_left = left.streams.iter().map(|it| (it, [Some(it), find(right, &it.name, &it.source)]));
    let only_right = right.streams.iter().filter(|it| find(left, &it.name, &it.source).is_none());
    let all = in_left.chain(only_right.map(|it| (it, [None, Some(it)])));
    all.filter(|(it, _)| it.source != ENVIRONMENT)
}

fn find<'a>(digest: &'a AuditStep, name: &str, source: &str) -> Option<&'a AuditStream> {
    digest.streams.iter().find(|it| it.source == source && it.name == name)
}

fn as_compared(stream: &Stream, sides: [String; 2]) -> [String; 2] {
    if stream.is_of_parameters() || stream.cause == Cause::State {
        return sides.map(|it| it.split(" | ").map(halved).join(" | "));
    }
    without_lone_dtypes(sides)
}

/// The server keeps the first half of a tensor's checksum.
fn halved(fingerprint: &str) -> String {
    match fingerprint.split_at_checked(16) {
        Some((checksum, rest)) if checksum.bytes().all(|it| it.is_ascii_hexdigit()) => {
            [&checksum[..8], rest].concat()
        }
        _ => fingerprint.to_owned(),
    }
}

/// A recorded array ends in its dtype, which counts only if both runs give one and they differ.
/// Records of format version 1 have none, nor have plain numbers.
fn without_lone_dtypes([left, right]: [String; 2]) -> [String; 2] {
    fn split(text: &str) -> (String, Vec<&str>) {
        let is_dtype = |name: &str| name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b':');
        let parts = text.split(" | ").map(|one| {
            one.rsplit_once(" dtype=").filter(|(_, name)| is_dtype(name)).unwrap_or((one, ""))
        });
        let (contents, dtypes): (Vec<_>, Vec<_>) = parts.unzip();
        (contents.join(" | "), dtypes.into_iter().filter(|it| !it.is_empty()).dedup().collect())
    }
    let ((left_contents, left_dtypes), (right_contents, right_dtypes)) =
        (split(&left), split(&right));
    if left_dtypes == right_dtypes || left_dtypes.is_empty() || right_dtypes.is_empty() {
        [left_contents, right_contents]
    } else {
        [left, right]
    }
}
