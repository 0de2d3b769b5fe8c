//! Losses as an SVG. plotters draws the axes and the lines, and the links are laid over them.

use itertools::Itertools;
use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;

use crate::base::error::{Result, error};
use crate::cli::output::visible;
use crate::cli::steps::short;

const SIZE: (u32, u32) = (1000, 320);
/// A line has two points for each, and a click picks one.
const COLUMNS: usize = 240;
// Placeholders, for which `style.css` has a light and a dark colour.
const GRID: RGBColor = RGBColor(0, 0, 1);
const LINES: [RGBColor; 2] = [RGBColor(0, 0, 2), RGBColor(0, 0, 3)];

type Point = (u64, f64);

#[derive(Clone, Copy, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Mark {
    Checkpoint,
    Resume,
    Chosen,
    Parting,
}

pub struct Plot<'a> {
    /// One or two, each with its name.
    pub lines: &'a [(&'a str, &'a [Point])],
    pub marks: Vec<(u64, Mark)>,
    pub spikes: Vec<Point>,
    /// Where a click on a step of the first line leads.
    pub link: Option<&'a dyn Fn(u64) -> String>,
}

impl Plot<'_> {
    pub fn draw(&self) -> Result<Markup> {
        let mut drawn = String::new();
        let overlay =
            self.chart(&mut drawn).map_err(|cause| error!(Internal, "cannot plot: {cause}"))?;
        Ok(html! {
            figure {
                svg viewBox=(format!("0 0 {} {}", SIZE.0, SIZE.1)) role="group" aria-label="The loss of each step" {
                    // Only numbers have gone into it.
                    g aria-hidden="true" { (PreEscaped(drawn)) }
                    (overlay)
                }
                figcaption {
                    @for (number, (name, _)) in self.lines.iter().enumerate() {
                        span class={ "key line" (number) } { (visible(name)) }
                    }
                    @for mark in self.marks.iter().map(|it| it.1).unique() {
                        span class={ "key " (<&str>::from(mark)) } { (mark.meaning()) }
                    }
                    @if self.link.is_some() { span.quiet { "Click a step to see its samples." } }
                }
            }
        })
    }

    /// Draws into `svg`, and returns what goes on top.
    fn chart(&self, svg: &mut String) -> Result<Markup, DrawingAreaErrorKind<std::io::Error>> {
        let points = || self.lines.iter().flat_map(|(_, line)| line.iter().copied());
        let ends = self.marks.iter().filter(|it| it.1 != Mark::Chosen).map(|it| it.0);
        let (first, last) =
            points().map(|it| it.0).chain(ends).minmax().into_option().unwrap_or_default();
        let (low, high) = heights(points().map(|it| it.1));
        // A loss that has diverged is drawn at the top.
        let placed = |(step, loss): Point| {
            (
                step.saturating_sub(first) as f64,
                if loss.is_finite() { loss.clamp(low, high) } else { high },
            )
        };

        let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(14)
            .x_label_area_size(24)
            .y_label_area_size(56)
            .build_cartesian_2d(0.0..(last - first).max(1) as f64, low..high)?;
        let step_label = |x: &f64| {
            if x.fract() == 0.0 {
                first.saturating_add(*x as u64).to_string()
            } else {
                String::new()
            }
        };
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh().max_light_lines(0).y_labels(6).bold_line_style(GRID).axis_style(GRID);
        mesh.x_label_formatter(&step_label).y_label_formatter(&|y| tick(*y)).draw()?;
        for ((_, line), colour) in self.lines.iter().zip(LINES) {
            chart
                .draw_series(LineSeries::new(thinned(line).map(placed), colour.stroke_width(2)))?;
        }
        area.present()?;

        let at = |point| chart.backend_coord(&placed(point));
        let (across, down) = chart.plotting_area().get_pixel_range();
        let marks = self.marks.iter().filter(|it| (first..=last).contains(&it.0));
        let marks = marks.map(|&(step, mark)| (at((step, low)).0, mark)).unique();
        let peaks = columns(self.lines[0].1).map(|it| extremes(it).1).collect_vec();
        let middles = peaks.iter().tuple_windows().map(|(&a, &b)| at(a).0.midpoint(at(b).0));
        let edges = [across.start].into_iter().chain(middles).chain([across.end]).tuple_windows();
        let says = |(step, loss): Point| format!("Step {step}, loss {}", short(loss));
        Ok(html! {
            @for (x, mark) in marks {
                @let top = if mark == Mark::Checkpoint { down.end - 10 } else { down.start };
                line class=(<&str>::from(mark)) x1=(x) x2=(x) y1=(top) y2=(down.end) {}
            }
            @if let Some(link) = self.link {
                @for (&peak, (left, right)) in peaks.iter().zip(edges) {
                    a.column href=(link(peak.0)) tabindex="-1" aria-hidden="true" {
                        title { (says(peak)) }
                        rect x=(left) width=(right - left) y=(down.start) height=(down.len()) {}
                    }
                }
                @for &spike in &self.spikes {
                    a.spike href=(link(spike.0)) aria-label=(says(spike)) {
                        title { (says(spike)) }
                        circle cx=(at(spike).0) cy=(at(spike).1) r="5" {}
                    }
                }
            }
        })
    }
}

impl Mark {
    fn meaning(self) -> &'static str {
        match self {
            Self::Checkpoint => "Checkpoint",
            Self::Resume => "Resume",
            Self::Chosen => "The chosen step",
            Self::Parting => "The first difference",
        }
    }
}

/// The ends of the axis, which are finite and apart whatever the losses.
fn heights(losses: impl Iterator<Item = f64>) -> (f64, f64) {
    let finite = losses.filter(|it| it.is_finite()).map(|it| it.clamp(-1e300, 1e300));
    let (low, high) = finite.minmax().into_option().unwrap_or((0.0, 1.0));
    let margin = ((high - low) / 20.0).max(high.abs() * 1e-3).max(1e-30);
    (if low >= 0.0 { (low - margin).max(0.0) } else { low - margin }, high + margin)
}

/// Without the zeros that would make 6.000 look like six thousand.
fn tick(height: f64) -> String {
    short(height)
        .parse::<f64>()
        .map_or_else(|_| short(height), |it| format!("{it:?}").trim_end_matches(".0").to_owned())
}

fn columns(line: &[Point]) -> impl Iterator<Item = &[Point]> {
    line.chunks(line.len().div_ceil(COLUMNS).max(1))
}

/// The lowest point and the highest, which is one that has diverged if there is any.
fn extremes(column: &[Point]) -> (Point, Point) {
    let height = |it: &Point| if it.1.is_finite() { it.1 } else { f64::INFINITY };
    let found = column.iter().copied().minmax_by(|a, b| height(a).total_cmp(&height(b)));
    found.into_option().expect("no column is empty")
}

/// Keeps each column's extremes, so that no spike is averaged away.
fn thinned(line: &[Point]) -> impl Iterator<Item = Point> {
    let in_order =
        |(low, high): (Point, Point)| if low.0 < high.0 { [low, high] } else { [high, low] };
    columns(line).map(extremes).flat_map(in_order).dedup_by(|a, b| a.0 == b.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thinned_line_keeps_every_spike() {
        let mut line = (0..20_000).map(|step| (step, 1.0 + (step % 7) as f64)).collect_vec();
        let odd = [(0, 90.0), (4321, -5.0), (4322, 99.0), (12_345, f64::NAN), (19_999, 50.0)];
        odd.iter().for_each(|&(step, loss)| line[step as usize].1 = loss);
        let kept = thinned(&line).map(|it| it.0).collect_vec();
        assert!(kept.len() <= 2 * COLUMNS && kept.is_sorted());
        assert!(odd.iter().all(|it| kept.contains(&it.0)));
    }

    #[test]
    fn any_losses_can_be_drawn() {
        let values = [0.0, 1.0, -1e-320, 1e15, f64::MAX, f64::MIN, f64::NAN, f64::NEG_INFINITY];
        for (a, b, last) in itertools::iproduct!(values, values, [5, u64::MAX - 1]) {
            let (line, link) = ([(4, a), (last, b)], |step: u64| format!("to-{step}"));
            let (marks, spikes) =
                (vec![(0, Mark::Chosen), (last + 1, Mark::Checkpoint)], line.to_vec());
            let plot = Plot { lines: &[("", &line), ("", &[])], marks, spikes, link: Some(&link) };
            assert!(plot.draw().unwrap().0.contains(&format!("to-{last}")));
        }
    }
}
