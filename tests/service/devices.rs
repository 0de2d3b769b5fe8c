//! Default generators, and torch.cuda's calls over all of them.

use futures_util::future::join_all;
use seedbank::ErrorKind::*;
use seedbank::{DeviceSet, DeviceState, GeneratorState, Run};

use crate::harness::*;

async fn seed_of(run: &Run, name: &str, node: &str) -> u64 {
    run.default_generator(device(name, node)).initial_seed().await.unwrap()
}

#[tokio::test]
async fn default_seeds_are_the_published_derivation_of_the_root_seed() {
    let server = Server::start();
    let run = server.run("").await;
    let cases = read_json(&data_file("derivation.json"));
    for case in cases.as_array().unwrap().iter().filter(|case| case["purpose"] == "device") {
        let root_seed = number(&case["root_seed"]);
        run.manual_seed_all_distinct(&DeviceSet::accelerators(), root_seed).await.unwrap();
        assert_eq!(run.info().await.unwrap().root_seed, Some(root_seed));
        let path = &case["path"];
        let name = format!("{}:{}", path[1].as_str().unwrap(), path[2]);
        assert_eq!(seed_of(&run, &name, path[0].as_str().unwrap()).await, number(&case["seed"]));
    }
}

#[tokio::test]
async fn racing_first_users_get_the_same_generator() {
    let server = Server::start();
    let runs = join_all((0..16).map(|_| server.run("new"))).await;
    let first_use = async |(run, name): (&Run, _)| {
        run.default_generator(device(name, "n")).reserve(4).await.unwrap()
    };
    let spellings = ["cuda:0", "GPU:0"].into_iter().cycle();
    let ranges = join_all(runs.iter().zip(spellings).map(first_use)).await;
    assert!(ranges.iter().all(|range| range.seed == ranges[0].seed));
    assert_tiles(ranges.iter().map(|range| (range.offset, range.count)).collect(), 64);
}

#[tokio::test]
async fn an_index_past_the_declared_count_is_refused_with_both_numbers() {
    let server = Server::start();
    let run = server.run("").await;
    let before = seed_of(&run, "cuda:5", "n").await;
    run.declare_devices("n", &[("GPU", 4)]).await.unwrap();

    let past = run.default_generator(device("cuda:5", "n")).reserve(1).await;
    assert_refused(past, OutOfRange, "index 5 is out of range: node \"n\" declared 4 cuda");
    for (name, node) in [("cuda:3", "n"), ("xpu:9", "n"), ("cuda:9", "other")] {
        run.default_generator(device(name, node)).reserve(1).await.unwrap();
    }
    run.declare_devices("n", &[("cuda", 8)]).await.unwrap();
    assert_eq!(seed_of(&run, "cuda:5", "n").await, before);

    assert_refused(run.declare_devices("n", &[("cuda", 1025)]).await, InvalidArgument, "1024");
    assert_refused(
        run.declare_devices("n", &[("cuda", 1), ("gpu", 2)]).await,
        InvalidArgument,
        "twice",
    );
}

#[tokio::test]
async fn a_seed_for_all_reaches_later_devices_and_spares_cpus_and_names() {
    let server = Server::start();
    let run = server.run("").await;
    let all = DeviceSet::accelerators();
    assert_eq!(run.manual_seed_all(&all, 5).await.unwrap().generator_count, 0);
    assert_eq!(seed_of(&run, "cuda:0", "a").await, 5);
    let cpu_seed = seed_of(&run, "cpu", "a").await;
    let named = run.set_random_seed_generator("g", 1).await.unwrap();

    let picked = run.seed_all(&all.on_node("a").unwrap()).await.unwrap();
    assert!(picked.seed < 1 << 53 && picked.generator_count == 1);
    assert_eq!(seed_of(&run, "cuda:0", "a").await, picked.seed);
    assert_eq!(seed_of(&run, "xpu:1", "a").await, picked.seed);
    assert_eq!(seed_of(&run, "cuda:0", "b").await, 5);
    assert_eq!(seed_of(&run, "cpu", "a").await, cpu_seed);
    assert_ne!(cpu_seed, 5);
    assert_eq!(named.initial_seed().await, Ok(1));
}

#[tokio::test]
async fn all_states_go_out_and_back_together_or_not_at_all() {
    let server = Server::start();
    let run = server.run("").await;
    let all = DeviceSet::accelerators();
    run.declare_devices("a", &[("cuda", 2)]).await.unwrap();
    let used = run.default_generator(device("cuda:3", "b"));
    used.random().await.unwrap();
    seed_of(&run, "cpu", "a").await;

    let saved = run.get_rng_state_all(&all).await.unwrap();
    let devices: Vec<_> = saved.iter().map(|it| it.device.clone().unwrap().to_string()).collect();
    assert_eq!(devices, ["cuda:0@a", "cuda:1@a", "cuda:3@b"]);
    assert_eq!(saved[2].state, used.get_state().await.unwrap());
    assert_eq!(saved[2].state.device(), 3);

    run.manual_seed_all(&all, 9).await.unwrap();
    let reseeded = run.get_rng_state_all(&all).await.unwrap();
    assert_refused(
        run.set_rng_state_all(&all, &saved[..2]).await,
        InvalidArgument,
        "2 states for 3 devices",
    );
    let swapped = [0, 2, 1].map(|index| saved[index].clone());
    assert_refused(
        run.set_rng_state_all(&all, &swapped).await,
        InvalidArgument,
        "state 1 is from cuda:3@b",
    );
    assert_eq!(run.get_rng_state_all(&all).await.unwrap(), reseeded);

    run.set_rng_state_all(&all, &saved).await.unwrap();
    assert_eq!(run.get_rng_state_all(&all).await.unwrap(), saved);

    let positional = [DeviceState::from(GeneratorState::new(77, 4))];
    run.set_rng_state_all(&all.on_node("b").unwrap(), &positional).await.unwrap();
    assert_eq!(used.reserve(1).await.map(|range| (range.seed, range.offset)), Ok((77, 4)));
}
