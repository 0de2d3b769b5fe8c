//! Listing a page at a time. A token is the row key of the next page's first record, so paging
//! stays in order while records come and go.

use itertools::Itertools;

use super::records::Record;
use super::row_key::{Rest, RowKey};
use super::transaction::Transaction;
use crate::base::error::{Result, error};
use crate::base::limits::PAGE_LENGTH;

#[derive(Default)]
pub struct PageRequest {
    /// 0 means as many as allowed.
    pub size: u32,
    pub token: String,
}

impl PageRequest {
    pub(super) fn start(&self) -> Result<Vec<u8>> {
        hex::decode(&self.token)
            .map_err(|_| error!(InvalidArgument, "the page token is not one that a list returned"))
    }

    pub(super) fn length(&self) -> usize {
        match self.size as usize {
            0 => PAGE_LENGTH,
            size => size.min(PAGE_LENGTH),
        }
    }
}

pub struct Page<T> {
    pub items: Vec<T>,
    /// Empty on the last page.
    pub next_token: String,
}

impl<T> Page<T> {
    pub fn try_map<U>(self, convert: impl FnMut(T) -> Result<U>) -> Result<Page<U>> {
        let items = self.items.into_iter().map(convert).collect::<Result<_>>()?;
        Ok(Page { items, next_token: self.next_token })
    }
}

impl Transaction<'_> {
    pub fn page<R: Record>(
        &self,
        prefix: &RowKey,
        request: &PageRequest,
    ) -> Result<Page<(Rest, R)>> {
        self.page_where(prefix, request, |_| true)
    }

    /// The records of all runs that are wanted, each with its run's name.
    pub fn page_of_runs<R: Record>(
        &self,
        request: &PageRequest,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Page<(String, R)>> {
        // Filtered before paging, since a page's token spells the next name.
        let wanted = |rest: &Rest| rest.clone().text().is_ok_and(|name| is_wanted(&name));
        let page = self.page_where(&RowKey::default(), request, wanted)?;
        page.try_map(|(mut rest, record)| Ok((rest.text()?, record)))
    }

    fn page_where<R: Record>(
        &self,
        prefix: &RowKey,
        request: &PageRequest,
        is_wanted: impl Fn(&Rest) -> bool,
    ) -> Result<Page<(Rest, R)>> {
        let start = request.start()?;
        let mut found = self.scan_from(prefix, &start).filter_ok(|(rest, _)| is_wanted(rest));
        let items = found.by_ref().take(request.length()).collect::<Result<_>>()?;
        let next = found.next().transpose()?;
        let next_token = next.map(|(rest, _)| hex::encode(rest.as_bytes())).unwrap_or_default();
        Ok(Page { items, next_token })
    }
}
