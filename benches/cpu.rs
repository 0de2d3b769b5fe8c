//! Fills on one CPU thread, beside torch and NumPy. Needs a `python3` that has both.

mod rounds;

use std::error::Error;
use std::hint::black_box;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use rounds::{compare, print_header, seconds};
use seedbank::sample::{Distribution, Fill, Function, GpuModel, RandomState, Shape};

/// Larger than any cache.
const COUNT: usize = 1 << 24;

fn main() -> Result<(), Box<dyn Error>> {
    rayon::ThreadPoolBuilder::new().num_threads(1).build_global()?;
    let mut python = Command::new("python3")
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/benches/rivals.py"), &COUNT.to_string()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut questions = python.stdin.take().expect("it is piped");
    let mut answers = BufReader::new(python.stdout.take().expect("it is piped")).lines();
    println!("{}\n", answers.next().ok_or("python3 needs torch and NumPy")??);
    let mut rival = |name: &str| -> f64 {
        writeln!(questions, "{name}").unwrap();
        answers.next().unwrap().unwrap().parse().unwrap()
    };

    let shape = Shape::new([COUNT as i64])?;
    let stream = |distribution| Fill::stream(distribution, 42, 0, 0, shape.clone());
    let launch =
        Fill::launch(Distribution::Uniform, 42, 0, GpuModel::new(108, 2048)?, shape.clone())?;
    let mut out = vec![1_f32; COUNT];
    print_header();
    for (name, fill, their_name, target) in [
        ("Philox uniform", stream(Distribution::Uniform), "torch.rand", Some(4.0)),
        ("Philox uniform", stream(Distribution::Uniform), "PCG64.random", Some(3.5)),
        ("Philox uniform, torch's layout", launch, "torch.rand", None),
        ("Philox normal", stream(Distribution::Normal), "torch.randn", None),
    ] {
        let ours = || seconds(|| assert_eq!(fill.sample().read(black_box(&mut out)), Ok(COUNT)));
        compare(COUNT, (name, ours), (their_name, || rival(their_name)), target);
    }

    // NumPy's legacy methods cannot fill an array that exists, so here both sides allocate.
    let normal = || {
        let sample =
            RandomState::from_seed(1).into_sample(Function::Normal, 0.0, 1.0, shape.clone());
        black_box(sample.unwrap().into_vec::<f64>().unwrap());
    };
    let name = "RandomState.normal";
    compare(COUNT, (name, || seconds(normal)), (name, || rival(name)), Some(1.0));

    drop(questions);
    python.wait()?;
    Ok(())
}
