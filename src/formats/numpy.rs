//! The states of NumPy's generators, and of Python's `random`.

use itertools::Itertools;
use serde_json::json;

use super::objects::{Node, field};
use super::saved::{BitGenerator, Contents, Kind, Twister};
use crate::base::error::{Result, bail};
use crate::base::text::abridge;
use crate::rng::Mt19937;
use crate::sample::RandomState;

/// Reads `node` if it is meant to be such a state.
pub fn recognize(node: Node) -> Option<Result<Contents>> {
    let length = node.items().len();
    if length == 3 && node.at(0).integer() == Some(3) && node.at(1).items().len() > 600 {
        Some(python(node))
    } else if length > 2 && node.at(0).text() == Some("MT19937") && node.at(1).text().is_none() {
        Some(legacy(node.at(1), node.at(2), node.at(3), node.at(4)))
    } else {
        let name = node.get("bit_generator").text()?;
        (!node.get("state").is_none()).then(|| dict(name, node))
    }
}

impl RandomState {
    /// JSON for `RandomState.set_state(json.load(file))`.
    pub fn to_json(&self) -> String {
        let state = json!({
            "bit_generator": "MT19937",
            "state": { "key": self.engine().words(), "pos": self.engine().position() },
            "has_gauss": u8::from(self.cached_normal().is_some()),
            "gauss": self.cached_normal().unwrap_or(0.0),
        });
        format!("{state}\n")
    }
}

/// `(3, (*words, position), cached gauss or None)`
fn python(node: Node) -> Result<Contents> {
    let numbers: Vec<u32> = field(node.at(1).integers(), "tuple of words")?;
    let (&position, words) = numbers.split_last().expect("there are over 600");
    let cached = node.at(2);
    let cached_normal = (!cached.is_none()).then(|| field(cached.float(), "gauss")).transpose()?;
    let engine = Mt19937::from_parts(words, position as usize)?;
    Ok(Contents::Python(Twister { engine, cached_normal }))
}

fn legacy(key: Node, position: Node, has_gauss: Node, gauss: Node) -> Result<Contents> {
    let words = field(array(key), "key")?;
    let engine = Mt19937::from_parts(&words, field(position.integer(), "pos")?)?;
    let is_cached = !has_gauss.is_none() && field(has_gauss.integer::<u8>(), "has_gauss")? != 0;
    let cached_normal = is_cached.then(|| field(gauss.float(), "gauss")).transpose()?;
    Ok(Contents::NumpyLegacy(Twister { engine, cached_normal }))
}

/// `{"bit_generator": name, "state": {...}, ...}`
fn dict(name: &str, node: Node) -> Result<Contents> {
    let state = node.get("state");
    let number = |name| field(state.get(name).integer::<u128>(), name);
    let numbers =
        |name, length| field(array::<u64>(state.get(name)).filter(|it| it.len() == length), name);
    let (kind, position, mut description) = match name {
        "MT19937" => {
            let (has_gauss, gauss) = (node.get("has_gauss"), node.get("gauss"));
            return legacy(state.get("key"), state.get("pos"), has_gauss, gauss);
        }
        "PCG64" | "PCG64DXSM" => {
            let kind = if name == "PCG64" { Kind::NumpyPcg64 } else { Kind::NumpyPcg64Dxsm };
            (kind, None, format!("state {}; inc {}", number("state")?, number("inc")?))
        }
        "SFC64" => {
            (Kind::NumpySfc64, None, format!("state {}", numbers("state", 4)?.iter().join(",")))
        }
        "Philox" => {
            let (key, counter) = (numbers("key", 2)?, numbers("counter", 4)?);
            let drawn =
                field(node.get("buffer_pos").integer().filter(|&it| it <= 4), "buffer_pos")?;
            let (key, counter) = (key.iter().join(","), counter.iter().join(","));
            (Kind::NumpyPhilox, Some(drawn), format!("key {key}; counter {counter}"))
        }
        _ => bail!(InvalidArgument, "the bit generator {:?} is unknown", abridge(name)),
    };
    if field(node.get("has_uint32").integer::<u8>(), "has_uint32")? != 0 {
        let cached: u32 = field(node.get("uinteger").integer(), "uinteger")?;
        description += &format!("; cached uint32 {cached}");
    }
    Ok(Contents::NumpyGenerator(BitGenerator { kind, position, description }))
}

pub fn is_array(node: Node) -> bool {
    node.callee().is_some_and(|name| {
        name.starts_with("numpy.")
            && (name.ends_with("._reconstruct") || name.ends_with("._frombuffer"))
    })
}

/// What a pickled `ndarray` of objects holds: their list, or if it has no dimensions, the one.
pub fn objects_in(node: Node) -> Option<Node> {
    let (shape, objects) = (node.state().at(1), node.state().at(4));
    (is_array(node) && objects.is_sequence())
        .then(|| if shape.items().len() == 0 { objects.at(0) } else { objects })
}

/// The values of a list, or of a pickled `ndarray` of unsigned integers.
fn array<T: TryFrom<i64> + TryFrom<u128>>(node: Node) -> Option<Vec<T>> {
    let (dtype, data) = match node.callee().and_then(|name| name.rsplit('.').next()) {
        Some("_reconstruct") => (node.state().at(2), node.state().at(4)),
        Some("_frombuffer") => (node.arguments().at(1), node.arguments().at(0)),
        _ => return node.integers(),
    };
    let width = match (dtype.state().at(1).text()?, dtype.arguments().at(0).text()?) {
        ("<", "u4") => 4,
        ("<", "u8" | "i8") => 8,
        _ => return None,
    };
    let value = |bytes: &[u8]| bytes.iter().rfold(0, |high, &low| high << 8 | u128::from(low));
    let data = data.bytes().filter(|data| data.len() % width == 0)?;
    data.chunks(width).map(|bytes| value(bytes).try_into().ok()).collect()
}
