//! JSON as Python's `json.dumps` writes a state, with bare integers of up to 128 bits.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_with::{DeserializeAs, Map, Same};

use super::objects::{Object, Objects, Value, check_depth};
use crate::base::error::{Error, Result, error};
use crate::base::text::abridge;

pub fn read(text: &str, objects: &mut Objects) -> Result<Value> {
    convert(serde_json::from_str(text).map_err(malformed)?, objects, 0)
}

pub fn malformed(cause: serde_json::Error) -> Error {
    error!(InvalidArgument, "the JSON is malformed: {}", abridge(&cause.to_string()))
}

/// The items of an array, or the keys and values of an object. This takes no memory, so that a limit
/// can be checked before they do.
pub fn count_children(raw: &RawValue) -> usize {
    let mut input = serde_json::Deserializer::from_str(raw.get());
    match raw.get().as_bytes()[0] {
        b'[' => Vec::<IgnoredAny>::deserialize(&mut input).map_or(0, |it| it.len()),
        b'{' => Map::<Same, Same>::deserialize_as(&mut input)
            .map_or(0, |it: Vec<(IgnoredAny, IgnoredAny)>| 2 * it.len()),
        _ => 0,
    }
}

/// Goes by way of each value's text, since serde_json would round a wide integer to a float.
fn convert(raw: &RawValue, objects: &mut Objects, depth: usize) -> Result<Value> {
    check_depth(depth)?;
    objects.charge(count_children(raw) * 2 * size_of::<Value>())?;
    let text = raw.get();
    let object = match text.as_bytes()[0] {
        b'n' => return Ok(Value::None),
        b'f' => return Ok(Value::Int(0)),
        b't' => return Ok(Value::Int(1)),
        b'"' => serde_json::from_str(text).map_or(Object::Skipped, Object::Text),
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(text).map_err(malformed)?;
            let items = items.into_iter().map(|item| convert(item, objects, depth + 1));
            Object::Sequence(items.collect::<Result<_>>()?)
        }
        b'{' => {
            let mut input = serde_json::Deserializer::from_str(text);
            let entries: Vec<(String, &RawValue)> =
                Map::<Same, Same>::deserialize_as(&mut input).map_err(malformed)?;
            let mut values = Vec::new();
            for (key, value) in entries {
                values
                    .extend([objects.add(Object::Text(key))?, convert(value, objects, depth + 1)?]);
            }
            Object::Dict(values)
        }
        _ => match (text.parse(), text.parse(), text.parse()) {
            (Ok(small), _, _) => return Ok(Value::Int(small)),
            (_, Ok(wide), _) => return objects.add_unsigned(wide),
            (_, _, Ok(float)) => return Ok(Value::Float(float)),
            _ => Object::Skipped,
        },
    };
    objects.add(object)
}
