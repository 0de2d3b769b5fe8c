//! Where `sample` and `fill` put their array: the file, the progress bar and Ctrl-C.

use std::path::{Path, PathBuf};
use std::pin::pin;

use futures_util::future::{self, Either};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::output::{Report, joined};
use super::signals;
use crate::base::blocking;
use crate::base::error::{Result, ensure};
use crate::files::{ArrayFile, Output};
use crate::sample::{Dtype, Sample, Shape};

#[derive(clap::Args)]
pub struct ArrayOutput {
    /// The file to write, or - for stdout
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The file's format [default: raw for a .bin or .raw file, and otherwise npy]
    #[arg(long)]
    format: Option<Format>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// NumPy's, for np.load
    Npy,
    /// The bare values, little-endian
    Raw,
}

impl ArrayOutput {
    pub fn raw(out: PathBuf) -> Self {
        Self { out, format: Some(Format::Raw) }
    }

    pub fn path(&self) -> &Path {
        &self.out
    }

    /// Reports the file, followed by `fields`.
    pub async fn write(self, sample: Sample, fields: Value) -> Result<Report> {
        let (shape, dtype) = (sample.shape().clone(), sample.dtype());
        self.draw_and_write(&shape, dtype, future::ok(sample), fields).await
    }

    /// Waits for `sample` only once the file is known to have room for it.
    pub async fn draw_and_write(
        self,
        shape: &Shape,
        dtype: Dtype,
        sample: impl Future<Output = Result<Sample>>,
        fields: Value,
    ) -> Result<Report> {
        let is_stdout = ["-", "/dev/stdout"].map(Path::new).contains(&&*self.out);
        let output = if is_stdout { Output::stdout() } else { Output::create(&self.out) }?;
        // A signal must not leave the unfinished file behind. A pipe leaves nothing, and a write
        // to it may block for good.
        let mut stop = pin!(match output.is_seekable() {
            true => Either::Left(signals::catch_stop()?),
            false => Either::Right(future::pending()),
        });
        let stopped_by = |signal: u8| Ok(Report::default().with_exit_code(128 + signal));

        let file = match self.format() {
            Format::Npy => ArrayFile::npy(output, shape, dtype)?,
            Format::Raw => ArrayFile::raw(output, shape, dtype)?,
        };
        let sample = tokio::select! {
            sample = sample => sample?,
            signal = &mut stop => return stopped_by(signal),
        };
        let cancel = CancellationToken::new();
        let mut writing = pin!(write_with_progress(file, sample, cancel.clone()));
        tokio::select! {
            written = &mut writing => written?,
            signal = stop => {
                cancel.cancel();
                if writing.await.is_err() {
                    return stopped_by(signal);
                }
            }
        }
        let file = json!({
            "file": self.out.to_string_lossy(),
            "dtype": dtype.to_string(),
            "shape": shape.to_string(),
            "count": shape.count().to_string(),
        });
        let report = Report::new(joined(file, fields));
        Ok(if is_stdout { report.on_stderr() } else { report })
    }

    fn format(&self) -> Format {
        let extension = self.out.extension().unwrap_or_default();
        let is_raw = ["bin", "raw"].iter().any(|raw| extension.eq_ignore_ascii_case(raw));
        self.format.unwrap_or(if is_raw { Format::Raw } else { Format::Npy })
    }
}

/// The bar draws itself only on a terminal.
async fn write_with_progress(
    file: ArrayFile,
    sample: Sample,
    cancel: CancellationToken,
) -> Result<()> {
    let style =
        ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let bar = ProgressBar::new(sample.remaining() * sample.dtype().size() as u64)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear);
    let progress = move |bytes| {
        ensure!(!cancel.is_cancelled(), Io, "stopped");
        bar.inc(bytes);
        Ok(())
    };
    blocking::run(move || file.write(sample, &progress)).await?
}
