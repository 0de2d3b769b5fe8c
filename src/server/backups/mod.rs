//! Reading runs for backups, and writing backups on a schedule.

mod folder;
mod schedule;

use std::time::SystemTime;

use bytes::Bytes;
use futures_util::{Stream, stream};
pub use schedule::Schedule;

use crate::bank::machine::{Bank, Cursor};
use crate::bank::store::View;
use crate::base::blocking;
use crate::base::error::Result;

/// The run's incarnation, which must be `known` unless that is 0, and its pieces. Each is read only
/// when it is asked for.
pub fn pieces(
    view: View,
    run: &str,
    known: u64,
) -> Result<(u64, impl Stream<Item = Result<Bytes>> + use<>)> {
    let info =
        Bank::new(&*view, SystemTime::now(), &mut || 0).run(run)?.command(known, |it| it.info())?;
    let next = async |(view, run, from): (View, String, Option<Cursor>)| {
        let Some(from) = from else { return Ok(None) };
        let read = move || {
            let (piece, next) =
                Bank::new(&*view, SystemTime::now(), &mut || 0).run(&run)?.export_piece(&from)?;
            Ok(Some((piece, (view, run, next))))
        };
        blocking::run(read).await?
    };
    Ok((info.incarnation, stream::try_unfold((view, info.name, Some(Cursor::default())), next)))
}
