//! Finding the states anywhere in an object, so that no trainer's layout needs code of its own.
//!
//! Most states are known by their shape. A torch CUDA state is any sixteen bytes, so there the
//! keys that lead to it have to say so.

use std::collections::HashSet;

use super::found::Found;
use super::objects::{Node, Value, check_depth, check_state_count};
use super::saved::{Contents, SavedState};
use super::{checkpoint, numpy, paddle, torch, torch_save};
use crate::base::error::{Error, Result, ensure, error};
use crate::base::text::abridge;

/// Where Hugging Face, Accelerate and Megatron put torch states. Anything else there is an error.
const STATE_KEYS: [&str; 7] = [
    "cpu",
    "cuda",
    "torch_manual_seed",
    "torch_cuda_manual_seed",
    "torch_rng_state",
    "cuda_rng_state",
    "rng_tracker_states",
];
/// Parts of other keys under which a tensor is taken for a state, if it has the right size.
const HINTS: [&str; 10] =
    ["rng", "random", "seed", "cuda", "gpu", "npu", "xpu", "hpu", "mlu", "musa"];
/// A list of dicts with one of these keys has a dict for each rank: PaddleNLP's, and Megatron's.
const RANK_KEYS: [&str; 2] = ["python", "random_rng_state"];
/// Shared objects are searched once for each path to them, which could otherwise take for ever.
const MOST_STEPS: usize = 1 << 27;

pub fn states(root: Node) -> Result<Found> {
    let mut search = Search::default();
    search.visit(root, 0)?;
    Ok(search.found)
}

#[derive(Default)]
struct Search<'a> {
    path: Vec<Step<'a>>,
    /// The objects that are being searched, and those that turned out to hold nothing.
    closed: HashSet<usize>,
    steps: usize,
    found: Found,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Key(Node<'a>),
    Index(usize),
    Rank {
        index: usize,
        of: usize,
    },
    /// Into the arguments or the state of an instance.
    Inside(Node<'a>),
}

impl<'a> Search<'a> {
    fn visit(&mut self, node: Node<'a>, depth: usize) -> Result<()> {
        let node = numpy::objects_in(node).unwrap_or(node);
        let Value::Object(id) = node.value else { return Ok(()) };
        if !self.closed.insert(id) {
            return Ok(());
        }
        self.steps += node.items().len() + node.entries().count();
        ensure!(self.steps <= MOST_STEPS, InvalidArgument, "it is too tangled to search");
        check_depth(depth)?;
        let found_before = self.found.states.len();
        match self.recognize(node) {
            Some(Ok(contents)) => self.record(contents),
            Some(Err(cause)) => self.found.unreadable.push(self.placed(cause)),
            None => match checkpoint::recognize(node) {
                Some(Ok(states)) => self.record_within(states),
                Some(Err(cause)) => self.found.unreadable.push(self.placed(cause)),
                None => self.visit_children(node, depth + 1)?,
            },
        }
        let Found { states, unreadable, doubtful, .. } = &self.found;
        check_state_count(states.len() + unreadable.len() + doubtful.len())?;
        if states.len() > found_before {
            self.closed.remove(&id);
        }
        Ok(())
    }

    fn visit_children(&mut self, node: Node<'a>, depth: usize) -> Result<()> {
        let of = node.items().len();
        let is_by_rank = RANK_KEYS.iter().any(|key| !node.at(0).get(key).is_none());
        self.steps += node.at(0).entries().count();
        let items = node.items().enumerate().map(|(index, item)| {
            (if is_by_rank { Step::Rank { index, of } } else { Step::Index(index) }, item)
        });
        let entries = node.entries().map(|(key, value)| (Step::Key(key), value));
        for (step, child) in items.chain(entries) {
            self.visit_step(step, child, depth)?;
        }
        // A pickled `RandomState` is built around an engine, which its own state then overwrites.
        let found_before = self.found.states.len();
        self.visit_step(Step::Inside(node), node.state(), depth)?;
        if self.found.states.len() == found_before {
            self.visit_step(Step::Inside(node), node.arguments(), depth)?;
        }
        Ok(())
    }

    fn visit_step(&mut self, step: Step<'a>, child: Node<'a>, depth: usize) -> Result<()> {
        self.path.push(step);
        self.visit(child, depth)?;
        self.path.pop();
        Ok(())
    }

    fn recognize(&mut self, node: Node) -> Option<Result<Contents>> {
        if !torch_save::is_tensor(node) && !numpy::is_array(node) {
            return paddle::recognize(node).or_else(|| numpy::recognize(node));
        }
        let bytes = torch_save::tensor_bytes(node).and_then(|bytes| {
            bytes.ok_or_else(|| {
                error!(InvalidArgument, "a torch state is a flat tensor of uint8, and this is not")
            })
        });
        let is_bytes = bytes.is_ok();
        let is_unmistakable = bytes.as_ref().is_ok_and(|it| torch::is_unmistakable(it));
        match bytes.and_then(|bytes| torch::read(&bytes)) {
            read if is_unmistakable || self.must_be_state(is_bytes) => Some(read),
            Ok(contents) => self.may_be_state().then_some(Ok(contents)),
            Err(cause) => {
                if self.own_name().is_some_and(|name| name.contains("rng")) {
                    self.found.doubtful.push(self.placed(cause));
                }
                None
            }
        }
    }

    fn placed(&self, cause: Error) -> Error {
        let entry = self.entry();
        if entry.is_empty() { cause } else { cause.within(entry) }
    }

    fn record(&mut self, contents: Contents) {
        let listed_rank = self.path.iter().find_map(|step| match *step {
            Step::Rank { index, of } => Some((index, of)),
            _ => None,
        });
        self.found.states.push(SavedState { entry: self.entry(), listed_rank, contents });
    }

    fn record_within(&mut self, states: Vec<SavedState>) {
        let here = self.entry();
        self.found.states.extend(states.into_iter().map(|state| {
            let entry = format!("{here}.{}", state.entry).trim_start_matches('.').to_owned();
            SavedState { entry, ..state }
        }));
    }

    /// The keys and the class names on the way here, innermost first.
    fn names(&self) -> impl Iterator<Item = &str> {
        self.path.iter().rev().filter_map(|step| match step {
            Step::Key(key) => key.text(),
            Step::Inside(instance) => instance.callee(),
            Step::Index(_) | Step::Rank { .. } => None,
        })
    }

    /// A file of nothing but byte tensors was given to us as a state, too.
    fn must_be_state(&self, is_bytes: bool) -> bool {
        (is_bytes && self.names().next().is_none())
            || self.names().take(2).any(|it| STATE_KEYS.contains(&it))
    }

    /// A GAN has a generator too, so that word counts only as the tensor's own name.
    fn may_be_state(&self) -> bool {
        let has_hint = |name: &str| {
            let name = abridge(name).to_ascii_lowercase().replace("input", "");
            HINTS.iter().any(|hint| name.contains(hint))
        };
        self.names().any(has_hint) || self.own_name().is_some_and(|it| it.contains("generator"))
    }

    /// The innermost name, without the modules that a state dict puts before it.
    fn own_name(&self) -> Option<String> {
        Some(abridge(self.names().next()?).rsplit('.').next()?.to_ascii_lowercase())
    }

    fn entry(&self) -> String {
        let spell = |step: &Step| match *step {
            Step::Index(index) | Step::Rank { index, .. } => format!("[{index}]"),
            Step::Key(key) => match (key.text(), key.integer::<i64>()) {
                (Some(text), _) => format!(".{}", abridge(text).escape_debug()),
                (_, Some(number)) => format!("[{number}]"),
                _ => "[?]".to_owned(),
            },
            Step::Inside(_) => String::new(),
        };
        let entry: String = self.path.iter().map(spell).collect();
        abridge(entry.strip_prefix('.').unwrap_or(&entry)).into_owned()
    }
}
