//! Naming every field in which two snapshots differ.

use std::collections::BTreeMap;
use std::fmt::Display;

use itertools::{EitherOrBoth, Itertools};
use sha2::{Digest, Sha256};

use super::Snapshot;
use super::contents::{Contents, Generator, Node, State};
use super::members::Member;
use crate::model::{GeneratorId, GeneratorKind};

/// One field with different values in two snapshots.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    /// The generator that the field belongs to, or `None` for a field of the run.
    pub generator: Option<GeneratorId>,
    /// The field, such as `root_seed` or `states[0].offset`.
    pub field: String,
    /// Its value in the first snapshot, if it is there.
    pub left: Option<String>,
    /// Its value in the second snapshot, if it is there.
    pub right: Option<String>,
}

/// Every field in which the two runs differ. Run names, labels and times are not compared.
pub fn differences(left: &Snapshot, right: &Snapshot) -> Vec<Difference> {
    let (left, right) = (left.contents(), right.contents());
    let mut report = Report::default();
    report.field("root_seed", left.root_seed, right.root_seed);
    report.optional("fenced", left.fenced, right.fenced);
    report.optional("first_offset", left.first_offset, right.first_offset);
    let [left_rules, right_rules] = [left, right].map(|contents| {
        serde_json::to_string(&contents.seed_overrides).expect("overrides hold no maps")
    });
    report.field("seed_overrides", left_rules, right_rules);
    for (label, left, right) in paired(&left.nodes, &right.nodes) {
        report.node(label, left, right);
    }
    let [left_members, right_members] =
        [left, right].map(|it| it.members.iter().flatten().enumerate());
    for (index, left, right) in paired(left_members, right_members) {
        report.member(index, left, right);
    }
    for (kind, left, right) in paired(by_kind(left), by_kind(right)) {
        report.generator = Some(GeneratorId::current(kind));
        match (left, right) {
            (Some(left), Some(right)) => report.generator(left, right),
            _ => report.presence("generator", left, right),
        }
    }
    report.differences
}

#[derive(Default)]
struct Report {
    generator: Option<GeneratorId>,
    differences: Vec<Difference>,
}

impl Report {
    fn node(&mut self, label: &str, left: Option<&Node>, right: Option<&Node>) {
        let blank = Node::default();
        let (left, right) = (left.unwrap_or(&blank), right.unwrap_or(&blank));
        for (device_type, left, right) in paired(&left.device_counts, &right.device_counts) {
            let field = format_args!("nodes[{label:?}].device_counts.{device_type}");
            self.optional(field, left, right);
        }
        let field = format_args!("nodes[{label:?}].derives_as");
        self.optional(field, left.derives_as.as_ref(), right.derives_as.as_ref());
    }

    /// The environment says where a state was drawn from, not what it is.
    fn member(&mut self, index: usize, left: Option<&Member>, right: Option<&Member>) {
        let (Some(left), Some(right)) = (left, right) else {
            return self.presence(format_args!("members[{index}]"), left, right);
        };
        for (name, left, right) in paired(&left.states, &right.states) {
            let [left, right] =
                [left, right].map(|it| it.map(|it| hex::encode(&Sha256::digest(&it.base64)[..8])));
            self.optional(format_args!("members[{index}].states[{name:?}]"), left, right);
        }
    }

    fn generator(&mut self, left: &Generator, right: &Generator) {
        self.optional("created_seed", left.created_seed, right.created_seed);
        self.field("state_index", left.state_index, right.state_index);
        for (index, pair) in left.states.iter().zip_longest(&right.states).enumerate() {
            let place = format!("states[{index}]");
            match pair.left_and_right() {
                (Some(left), Some(right)) => self.state(&place, left, right),
                (left, right) => self.presence(place, left, right),
            }
        }
    }

    fn state(&mut self, place: &str, left: &State, right: &State) {
        self.field(format_args!("{place}.seed"), left.seed, right.seed);
        self.field(format_args!("{place}.offset"), left.offset, right.offset);
        if left.cpu_engine != right.cpu_engine {
            self.field(format_args!("{place}.cpu_engine"), engine(left), engine(right));
        }
        for (name, left, right) in paired(&left.keys, &right.keys).filter(|(_, a, b)| a != b) {
            self.optional(format_args!("{place}.keys[{name:?}]"), left, right);
        }
        let [left, right] = [left, right].map(|state| {
            state.retired_prefixes.iter().map(|prefix| (prefix, ())).collect::<BTreeMap<_, _>>()
        });
        for (prefix, left, right) in paired(left, right) {
            self.presence(format_args!("{place}.retired_prefixes[{prefix:?}]"), left, right);
        }
    }

    fn presence<T>(&mut self, field: impl Display, left: Option<T>, right: Option<T>) {
        self.optional(field, left.map(|_| "present"), right.map(|_| "present"));
    }

    fn field<T: PartialEq + Display>(&mut self, field: impl Display, left: T, right: T) {
        self.optional(field, Some(left), Some(right));
    }

    fn optional<T: PartialEq + Display>(
        &mut self,
        field: impl Display,
        left: Option<T>,
        right: Option<T>,
    ) {
        if left != right {
            self.differences.push(Difference {
                generator: self.generator.clone(),
                field: field.to_string(),
                left: left.map(|value| value.to_string()),
                right: right.map(|value| value.to_string()),
            });
        }
    }
}

/// Walks two sorted maps side by side.
fn paired<K: Ord, V, M: IntoIterator<Item = (K, V)>>(
    left: M,
    right: M,
) -> impl Iterator<Item = (K, Option<V>, Option<V>)> {
    left.into_iter().merge_join_by(right, |a, b| a.0.cmp(&b.0)).map(|pair| match pair {
        EitherOrBoth::Both((key, left), (_, right)) => (key, Some(left), Some(right)),
        EitherOrBoth::Left((key, left)) => (key, Some(left), None),
        EitherOrBoth::Right((key, right)) => (key, None, Some(right)),
    })
}

fn by_kind(contents: &Contents) -> BTreeMap<GeneratorKind, &Generator> {
    contents.generators.iter().map(|it| (it.id.kind().expect("validated"), it)).collect()
}

/// Enough of an engine to tell it from another.
fn engine(state: &State) -> String {
    let Some(engine) = state.moved_engine().expect("validated") else { return "as seeded".into() };
    let digest = Sha256::digest(engine.words().iter().join(" "));
    format!("position {} of words {}", engine.position(), hex::encode(&digest[..8]))
}
