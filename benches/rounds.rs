//! Comparing two things by timing them in turn, so that a busy moment hits both.

use std::time::Instant;

const ROUNDS: usize = 15;

pub fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

pub fn print_header() {
    println!("| Ours | Million a second | Beside | Million a second | Ratio | Target |");
    println!("|---|---|---|---|---|---|");
}

/// Each side makes `count` values and returns its seconds. Prints medians, as a table's row.
pub fn compare(
    count: usize,
    (our_name, mut ours): (&str, impl FnMut() -> f64),
    (their_name, mut theirs): (&str, impl FnMut() -> f64),
    target: Option<f64>,
) {
    let _warm_up = (ours(), theirs());
    let rounds = [(); ROUNDS].map(|()| (ours(), theirs()));
    let median = |figure: &dyn Fn((f64, f64)) -> f64| {
        let mut figures = rounds.map(figure);
        figures.sort_by(f64::total_cmp);
        figures[ROUNDS / 2]
    };
    let our_rate = median(&|(ours, _)| count as f64 / ours / 1e6);
    let their_rate = median(&|(_, theirs)| count as f64 / theirs / 1e6);
    let ratio = median(&|(ours, theirs)| theirs / ours);
    let verdict = target.map_or(String::new(), |target| {
        format!("{target}, {}", if ratio >= target { "met" } else { "MISSED" })
    });
    println!(
        "| {our_name} | {our_rate:.0} | {their_name} | {their_rate:.0} | {ratio:.2} | {verdict} |"
    );
}
