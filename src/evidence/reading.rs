//! Reading a history a page at a time, with its training steps among its other records.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use itertools::Itertools;

use super::compare::by_place;
use super::side::Side;
use crate::base::error::Result;
use crate::model::AuditRecord;
use crate::rng::PathElement;
use crate::wire::steps::{self, Names};
use crate::wire::{self, pb};

/// A difference is usually all in one step, and a whole piece may be large.
const WHOLE_PIECES_IN_A_PAGE: u32 = 32;

/// The digest of each step.
pub struct Digests<'a> {
    run: &'a Side,
    page: VecDeque<pb::AuditStep>,
    next_token: Option<String>,
    pieces: Pieces<'a>,
    pub incomplete: bool,
    /// The one that recorded the step which was taken last.
    pub attempt: Option<u64>,
}

impl<'a> Digests<'a> {
    pub fn of(run: &'a Side) -> Self {
        let (page, next_token, pieces) = (VecDeque::new(), Some(String::new()), Pieces::brief(run));
        Self { run, page, next_token, pieces, incomplete: false, attempt: None }
    }

    /// Leaves out the training steps.
    pub fn of_plain_records(run: &'a Side) -> Self {
        Self { pieces: Pieces { next: None, ..Pieces::whole(run) }, ..Self::of(run) }
    }

    /// The number of the next step, if there is one.
    pub async fn peek(&mut self) -> Result<Option<Option<i128>>> {
        while let Some(page_token) = self.next_token.take_if(|_| self.page.is_empty()) {
            let request = pb::ListAuditStepsRequest { page_token, ..Default::default() };
            let reply = self.run.digests(request).await?;
            self.page = reply.steps.into();
            self.next_token = Some(reply.next_page_token).filter(|token| !token.is_empty());
            self.incomplete |= reply.incomplete;
        }
        let trained = self.pieces.peek().await?.map(|it| Some(it.into()));
        Ok(self.next()?.into_iter().chain(trained).min())
    }

    /// An empty digest, unless that step is next.
    pub async fn take(&mut self, step: Option<i128>) -> Result<pb::AuditStep> {
        let is_next = self.next()? == Some(step);
        let mut digest = self.page.pop_front_if(|_| is_next).unwrap_or_default();
        let pieces = self.pieces.take(step).await?;
        self.attempt = pieces.last().and_then(|it| it.record.as_ref()).map(|it| it.attempt);
        for piece in pieces {
            digest.folded |= piece.folded;
            piece.streams.into_iter().for_each(|it| steps::add_stream(&mut digest.streams, it));
        }
        Ok(digest)
    }

    fn next(&self) -> Result<Option<Option<i128>>> {
        self.page.front().map(|it| wire::step(it.step.as_ref())).transpose()
    }
}

/// The records of the steps that are asked for.
pub struct Records<'a> {
    run: &'a Side,
    page: VecDeque<AuditRecord>,
    next_token: Option<String>,
    pieces: Pieces<'a>,
    pub fetched: u64,
}

impl<'a> Records<'a> {
    pub fn of(run: &'a Side) -> Self {
        let (page, next_token) = (VecDeque::new(), Some(String::new()));
        Self { run, page, next_token, pieces: Pieces::whole(run), fetched: 0 }
    }

    /// Steps must be asked for in order. Whole pages between two of them are never read.
    pub async fn of_step(&mut self, step: Option<i128>) -> Result<Vec<AuditRecord>> {
        let pieces = self.pieces.skip_to(step).await?;
        let trained = self.pieces.points(&pieces).await?;
        self.fetched += trained.len() as u64;
        Ok(in_order([self.plain(step).await?, trained].concat()))
    }

    async fn plain(&mut self, step: Option<i128>) -> Result<Vec<AuditRecord>> {
        self.page.drain(..self.page.partition_point(|it| it.path.step() < step));
        if let Some(token) = self.next_token.as_mut().filter(|_| self.page.is_empty()) {
            token.clear();
        }
        let mut found = Vec::new();
        loop {
            found.extend(self.page.drain(..self.page.partition_point(|it| it.path.step() == step)));
            let Some(page_token) = self.next_token.take_if(|_| self.page.is_empty()) else {
                return Ok(found);
            };
            let from_step = step.map(|it| PathElement::Integer(it).into());
            let request = pb::ListAuditRequest { page_token, from_step, ..Default::default() };
            let reply = self.run.records(request).await?;
            self.fetched += reply.records.len() as u64;
            self.page = reply.records.into_iter().map(TryInto::try_into).try_collect()?;
            self.next_token = Some(reply.next_page_token).filter(|token| !token.is_empty());
        }
    }
}

/// The pieces of the training steps.
pub struct Pieces<'a> {
    run: &'a Side,
    page: VecDeque<pb::StepPiece>,
    next: Option<pb::ListStepsRequest>,
    names: Names,
}

impl<'a> Pieces<'a> {
    pub fn brief(run: &'a Side) -> Self {
        let next = Some(pb::ListStepsRequest { brief: true, ..Default::default() });
        Self { next, ..Self::whole(run) }
    }

    pub fn losses(run: &'a Side) -> Self {
        let request =
            pb::ListStepsRequest { brief: true, without_digests: true, ..Default::default() };
        Self { next: Some(request), ..Self::whole(run) }
    }

    pub fn whole(run: &'a Side) -> Self {
        let next =
            Some(pb::ListStepsRequest { page_size: WHOLE_PIECES_IN_A_PAGE, ..Default::default() });
        Self { run, page: VecDeque::new(), next, names: Names::new() }
    }

    /// The number of the next step, if there is one.
    pub async fn peek(&mut self) -> Result<Option<u64>> {
        while let Some(request) = self.next.take_if(|_| self.page.is_empty()) {
            let reply = self.run.pieces(request.clone()).await?;
            self.page = reply.pieces.into();
            let page_token = Some(reply.next_page_token).filter(|token| !token.is_empty());
            self.next = page_token.map(|page_token| pb::ListStepsRequest { page_token, ..request });
        }
        Ok(self.page.front().map(step_of))
    }

    /// Nothing, unless that step is next.
    pub async fn take(&mut self, step: Option<i128>) -> Result<Vec<pb::StepPiece>> {
        let mut found = Vec::new();
        while self.peek().await?.is_some_and(|it| Some(it.into()) == step) {
            found.extend(self.page.pop_front());
        }
        Ok(found)
    }

    /// As `take`, for any later step.
    pub async fn skip_to(&mut self, step: Option<i128>) -> Result<Vec<pb::StepPiece>> {
        let Some(Ok(from_step)) = step.map(u64::try_from) else { return Ok(Vec::new()) };
        self.page.drain(..self.page.partition_point(|it| step_of(it) < from_step));
        if let Some(next) = self.next.as_mut().filter(|_| self.page.is_empty()) {
            (next.page_token, next.from_step) = (String::new(), from_step);
        }
        self.take(step).await
    }

    pub async fn points(&mut self, pieces: &[pb::StepPiece]) -> Result<Vec<AuditRecord>> {
        let mut points = Vec::new();
        for piece in pieces {
            let Some(record) = &piece.record else { continue };
            for tensors in record.tensors.iter().filter(|_| !piece.folded) {
                if let Entry::Vacant(unknown) = self.names.entry(tensors.list) {
                    unknown.insert(self.run.names(tensors.list).await?);
                }
            }
            points.extend(steps::points(record, &self.names));
        }
        Ok(points)
    }
}

/// With one record for each place, which has all the fingerprints that the place was given.
pub fn in_order(mut records: Vec<AuditRecord>) -> Vec<AuditRecord> {
    records.sort_by(by_place);
    records.dedup_by(|later, kept| {
        let is_same_place = by_place(kept, later).is_eq();
        if is_same_place {
            kept.fingerprints.append(&mut later.fingerprints);
            kept.fingerprints.sort();
            kept.fingerprints.dedup();
        }
        is_same_place
    });
    records
}

fn step_of(piece: &pb::StepPiece) -> u64 {
    piece.record.as_ref().map_or(0, |it| it.step)
}
