//! An ordered map of bytes, and changes laid over one.

use std::{cmp::Ordering, collections::BTreeMap, ops::Bound, sync::Arc};

use bytes::Bytes;
use itertools::{EitherOrBoth, Itertools};

use crate::base::error::Result;

/// New values by key, with `None` for a deletion.
pub type Changes = BTreeMap<Bytes, Option<Bytes>>;

/// Keys and values in key order.
pub type Scan<'a> = Box<dyn Iterator<Item = Result<(Bytes, Bytes)>> + 'a>;

/// What the state machine reads from.
pub trait Records {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>>;

    /// The records from `start` up to but not including `end`.
    fn scan(&self, start: &[u8], end: &[u8]) -> Scan<'_>;
}

impl Records for BTreeMap<Bytes, Bytes> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(BTreeMap::get(self, key).cloned())
    }

    fn scan(&self, start: &[u8], end: &[u8]) -> Scan<'_> {
        let range = self.range::<[u8], _>((Bound::Included(start), Bound::Excluded(end)));
        Box::new(range.map(|(key, value)| Ok((key.clone(), value.clone()))))
    }
}

impl<R: Records> Records for Arc<R> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        R::get(self, key)
    }

    fn scan(&self, start: &[u8], end: &[u8]) -> Scan<'_> {
        R::scan(self, start, end)
    }
}

/// `base` as it would read once `changes` were applied to it.
#[derive(Clone, Copy)]
pub struct Overlay<'a> {
    pub changes: &'a Changes,
    pub base: &'a dyn Records,
}

impl<'a> Overlay<'a> {
    pub fn get(self, key: &[u8]) -> Result<Option<Bytes>> {
        match self.changes.get(key) {
            Some(changed) => Ok(changed.clone()),
            None => self.base.get(key),
        }
    }

    pub fn scan(self, start: &[u8], end: &[u8]) -> Scan<'a> {
        lay_over(self.changes, self.base.scan(start, end), start, end)
    }
}

/// Applies `changes` to a scan from `start` to `end`.
pub fn lay_over<'a>(changes: &'a Changes, scan: Scan<'a>, start: &[u8], end: &[u8]) -> Scan<'a> {
    let changed = changes.range::<[u8], _>((Bound::Included(start), Bound::Excluded(end)));
    let merged = scan.merge_join_by(changed, |stored, (key, _)| {
        // A read error goes first, so that no change can hide it.
        stored.as_ref().map_or(Ordering::Less, |(stored_key, _)| stored_key.cmp(key))
    });
    Box::new(merged.filter_map(|entry| match entry {
        EitherOrBoth::Left(stored) => Some(stored),
        EitherOrBoth::Right((key, value)) | EitherOrBoth::Both(_, (key, value)) => {
            value.clone().map(|value| Ok((key.clone(), value)))
        }
    }))
}
