//! Reading a run's audit, a page at a time.

use std::collections::VecDeque;

use itertools::Itertools;

use crate::base::error::Result;
use crate::cli::diff::side::Side;
use crate::model::AuditRecord;
use crate::rng::PathElement;
use crate::wire::{self, pb};

pub struct Steps<'a> {
    run: &'a Side,
    page: VecDeque<pb::AuditStep>,
    next_token: Option<String>,
    pub incomplete: bool,
}

impl<'a> Steps<'a> {
    pub fn of(run: &'a Side) -> Self {
        Self { run, page: VecDeque::new(), next_token: Some(String::new()), incomplete: false }
    }

    /// The number of the next step, if there is one.
    pub async fn peek(&mut self) -> Result<Option<Option<i128>>> {
        while let Some(page_token) = self.next_token.take_if(|_| self.page.is_empty()) {
            let request = pb::ListAuditStepsRequest { page_token, ..Default::default() };
            let reply = self.run.steps(request).await?;
            self.page = reply.steps.into();
            self.next_token = Some(reply.next_page_token).filter(|token| !token.is_empty());
            self.incomplete |= reply.incomplete;
        }
        self.next()
    }

    /// An empty digest, unless that step is next.
    pub fn take(&mut self, step: Option<i128>) -> Result<pb::AuditStep> {
        let is_next = self.next()? == Some(step);
        Ok(self.page.pop_front_if(|_| is_next).unwrap_or_default())
    }

    fn next(&self) -> Result<Option<Option<i128>>> {
        self.page.front().map(|it| wire::step(it.step.as_ref())).transpose()
    }
}

pub struct Records<'a> {
    run: &'a Side,
    page: VecDeque<AuditRecord>,
    next_token: Option<String>,
    pub fetched: u64,
}

impl<'a> Records<'a> {
    pub fn of(run: &'a Side) -> Self {
        Self { run, page: VecDeque::new(), next_token: Some(String::new()), fetched: 0 }
    }

    /// Steps must be asked for in order. Whole pages between two of them are never read.
    pub async fn of_step(&mut self, step: Option<i128>) -> Result<Vec<AuditRecord>> {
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
