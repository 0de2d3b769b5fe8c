//! Random histories, held against the model.

use std::collections::{BTreeMap, BTreeSet};

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use super::World;
use super::model::{Ask, Model, Op, Outcome, ROOT_SEED, SeedAll, Who};
use crate::bank::machine::{PageRequest, RunTransaction};
use crate::base::testing::seeded;
use crate::{Device, DeviceSet, GeneratorId, GeneratorState, Reserve, Result, Snapshot};

// Names that are prefixes of one another would expose any slack in how row keys are delimited.
const NAMES: &[&str] = &["a", "ab"];
const NODES: &[&str] = &["", "n"];
const KEYS: &[&str] = &["s1/", "s1/a", "s1/é", "s17/a", "s2"];
const PREFIXES: &[&str] = &["s1", "s1/", "s1/a", "s17/", "x"];
const LABELS: &[&str] = &["l", "ll"];

fn who() -> impl Strategy<Value = Who> {
    let device = (select(NODES), select(&["cpu", "cuda"]), 0..2_i64);
    prop_oneof![
        select(NAMES).prop_map(Who::Named),
        device.prop_map(|(n, t, i)| Who::Device(n, t, i))
    ]
}

fn seed() -> impl Strategy<Value = u64> {
    select(&[0, 7, (1 << 53) + 1, u64::MAX])
}

fn ask() -> impl Strategy<Value = Ask> {
    let count = prop_oneof![20 => 1..4_u64, 1 => select(&[0, u64::MAX])];
    let alignment = prop_oneof![3 => Just(4), 1 => select(&[0, 1, 3])];
    let (state, key) = (option::weighted(0.1, 0..2_u32), option::of(select(KEYS)));
    (who(), state, count, alignment, key, prop::bool::weighted(0.1)).prop_map(
        |(who, state, count, alignment, key, existing_only)| Ask {
            who,
            state,
            count,
            alignment,
            key,
            existing_only,
        },
    )
}

fn op() -> impl Strategy<Value = Op> {
    let offset = select(&[0, 5, u64::MAX - 9]);
    let scope = (option::of(select(NODES)), option::of(select(&["cpu", "cuda"])));
    prop_oneof![
        20 => vec(ask(), 1..4).prop_map(Op::Batch),
        5 => (select(NAMES), seed(), any::<bool>())
            .prop_map(|(name, seed, exist_ok)| Op::Create { name, seed, exist_ok }),
        1 => who().prop_map(Op::Delete),
        3 => (who(), select(PREFIXES)).prop_map(|(who, prefix)| Op::Retire(who, prefix)),
        3 => (who(), select(&[0, 1, 311, 313])).prop_map(|(who, count)| Op::Random(who, count)),
        2 => (who(), seed(), offset).prop_map(|(who, seed, offset)| Op::SetState { who, seed, offset }),
        2 => who().prop_map(Op::Register),
        2 => (who(), 0..3_u32).prop_map(|(who, index)| Op::Switch(who, index)),
        1 => (select(NODES), 0..3_u32).prop_map(|(node, cuda)| Op::Declare { node, cuda }),
        2 => (scope, seed(), any::<bool>()).prop_map(|((node, device_type), seed, distinct)| {
            Op::SeedAll(SeedAll { node, device_type, seed, distinct })
        }),
        1 => select(LABELS).prop_map(Op::Snapshot),
        2 => select(LABELS).prop_map(Op::Restore),
    ]
}

fn id(who: Who) -> GeneratorId {
    match who {
        Who::Named(name) => GeneratorId::named(name).unwrap(),
        Who::Device(node, kind, index) => {
            Device::new(kind, index).unwrap().on_node(node).unwrap().into()
        }
    }
}

fn apply(run: &mut RunTransaction, op: &Op) -> Outcome {
    run.command(0, |run| try_apply(run, op)).map_err(|refusal| refusal.kind())
}

fn try_apply(run: &mut RunTransaction, op: &Op) -> Result<Vec<u64>> {
    match *op {
        Op::Create { name, seed, exist_ok } => run.create_named(name.into(), seed, exist_ok)?,
        Op::Delete(who) => run.delete_generator(&id(who))?,
        Op::Batch(ref asks) => {
            let mut numbers = Vec::new();
            for &Ask { who, state, count, alignment, key, existing_only } in asks {
                let key = key.map(Into::into);
                let request =
                    Reserve { key, existing_only, ..Reserve::new(count).alignment(alignment) };
                let range =
                    run.reserve(&GeneratorId { state_index: state, ..id(who) }, &request)?;
                numbers.extend([range.seed, range.offset, range.count]);
            }
            return Ok(numbers);
        }
        Op::Retire(who, prefix) => return Ok(vec![run.retire_keys(&id(who), prefix)?]),
        Op::Random(who, count) => return run.random(&id(who), count),
        Op::SetState { who, seed, offset } => {
            run.set_state(&id(who), &GeneratorState::new(seed, offset))?
        }
        Op::Register(who) => return Ok(vec![run.register_state_index(&id(who), None)?.into()]),
        Op::Switch(who, index) => run.set_state_index(&id(who), index)?,
        Op::Declare { node, cuda } => run.declare_devices(node, &[("cuda".into(), cuda)].into())?,
        Op::SeedAll(SeedAll { node, device_type, seed, distinct }) => {
            run.manual_seed_all(&DeviceSet::new(node, device_type)?, seed, distinct)?;
        }
        Op::Snapshot(label) => _ = run.create_snapshot(label, None)?,
        Op::Restore(label) => {
            let file = run.load_snapshot(label)?.to_json();
            run.restore(Snapshot::from_json(&file)?, &BTreeMap::new())?;
        }
    }
    Ok(Vec::new())
}

fn seeded_world() -> World {
    let mut world = World::default();
    world.on_run(|run| run.manual_seed_all(&DeviceSet::accelerators(), ROOT_SEED, true)).unwrap();
    world
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn replies_and_listings_match_the_model(groups in vec(vec(op(), 1..6), 1..40)) {
        let (mut world, mut model) = (seeded_world(), Model::default());
        for group in groups {
            world.on_run(|run| {
                for op in &group {
                    assert_eq!(apply(run, op), model.apply(op), "{op:?}");
                }
            });
            let listed = world.on_run(|run| run.list_generators(&PageRequest::default())).unwrap();
            let actual = listed.items.into_iter().map(|it| {
                (it.id, it.seed, it.offset, it.key_count as usize, it.state_count as usize)
            });
            let expected = model.generators.iter().map(|(&who, generator)| {
                let state = &generator.states[generator.current];
                (id(who), state.seed, state.offset, state.keys.len(), generator.states.len())
            });
            itertools::assert_equal(actual, expected);
            let counted = world.on_run(|run| run.info()).unwrap().generator_count;
            assert_eq!(counted, model.generators.len() as u64);
        }
    }

    #[test]
    fn refusals_change_no_record_and_deleting_the_run_leaves_none(ops in vec(op(), 1..80)) {
        let mut world = seeded_world();
        for op in ops {
            let before = world.records.clone();
            if world.on_run(|run| apply(run, &op)).is_err() {
                assert_eq!(world.records, before, "{op:?}");
            }
        }
        world.on_run(|run| run.delete_for_good()).unwrap();
        assert_eq!(world.records, BTreeMap::new());
    }

    #[test]
    fn undeleting_brings_back_every_record(ops in vec(op(), 1..80)) {
        let mut world = seeded_world();
        ops.iter().for_each(|op| _ = world.on_run(|run| apply(run, op)));
        super::archives::assert_comes_back_whole(&mut world);
    }

    #[test]
    fn renamed_nodes_keep_their_seeds_and_never_share_them(
        rounds in vec((subsequence(vec!["a", "b", "c", "d"], 2).prop_shuffle(), any::<bool>()), 1..8),
    ) {
        let (mut world, mut labels) = (seeded_world(), ["a", "b"]);
        let seed_of = |run: &mut RunTransaction, node, index| {
            run.describe(&id(Who::Device(node, "cuda", index))).unwrap().seed
        };
        let expected = seeded_world().on_run(|run| labels.map(|node| seed_of(run, node, 1)));
        world.on_run(|run| labels.map(|node| seed_of(run, node, 0)));

        for (targets, rename_both) in rounds {
            let second = if rename_both || targets[0] == labels[1] { targets[1] } else { labels[1] };
            let renamed = [targets[0], second];
            let renames = labels.iter().zip(renamed).filter(|(old, new)| *old != new);
            let renames = renames.map(|(old, new)| (old.to_string(), new.to_string())).collect();
            world.on_run(|run| {
                let file = run.cut(None, Vec::new()).unwrap().to_json();
                run.restore(Snapshot::from_json(&file).unwrap(), &renames).unwrap();
            });
            labels = renamed;
        }

        assert_eq!(world.on_run(|run| labels.map(|node| seed_of(run, node, 1))), expected);
        let all = world.on_run(|run| ["a", "b", "c", "d"].map(|node| seed_of(run, node, 2)));
        assert_eq!(BTreeSet::from(all).len(), 4);
    }
}
