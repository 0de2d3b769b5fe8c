//! The two containers of `torch.save`, and the byte tensors in them.
//!
//! Only the pickle and small byte storages are read, so a checkpoint of any size opens at once.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, Write};

use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use super::objects::{Node, Object, Objects, Value, field};
use super::pickle::{self, Writer};
use crate::base::error::{Error, Result, error};

const LEGACY_MAGIC: u128 = 0x1950_a86a_20f9_469c_fc6c;
const REBUILD_TENSOR: &str = "torch._utils._rebuild_tensor_v2";
const BYTE_STORAGE: &str = "torch.ByteStorage";
/// How `pickle.dumps` spells a storage: the legacy container, in bytes.
const EMBEDDED_STORAGE: &str = "torch.storage._load_from_bytes";
/// Room for a state that is a view of several that were gathered together.
const LOADED_STORAGE_BYTES: u64 = 1 << 18;

pub fn is_zip(head: &[u8]) -> bool {
    head.starts_with(b"PK\x03\x04")
}

/// `None` for a zip archive of some other kind.
pub fn read_zip(input: impl Read + Seek, objects: &mut Objects) -> Result<Option<Value>> {
    let mut archive = ZipArchive::new(input).map_err(damaged)?;
    let folder = (archive.file_names())
        .find_map(|name| Some(name.ok()?.strip_suffix("/data.pkl")?.to_owned()));
    let Some(folder) = folder else { return Ok(None) };
    // Each member is read to its end, which is where its checksum is compared. torch can be told
    // to leave checksums out, and then writes zeros.
    let mut member = |name: &str, read: &mut dyn FnMut(&mut dyn BufRead) -> Result<()>| {
        let index = archive.index_for_name(&format!("{folder}/{name}"));
        let index = index.ok_or_else(|| damaged(format_args!("{name:?} is missing")))?;
        let has_checksum = archive.by_index(index).map_err(damaged)?.crc32() != 0;
        let options = zip::ZipReadOptions::new().ignore_crc32(!has_checksum);
        let mut input =
            BufReader::new(archive.by_index_with_options(index, options).map_err(damaged)?);
        read(&mut input)?;
        io::copy(&mut input, &mut io::sink()).map(drop).map_err(damaged)
    };
    let mut root = Value::None;
    member("data.pkl", &mut |input| pickle::read(input, objects).map(|it| root = it))?;
    for (key, storage) in storages(objects) {
        if storage.is_wanted() {
            member(&format!("data/{key}"), &mut |input| storage.load(input, objects))?;
        }
    }
    Ok(Some(root))
}

/// Reads the legacy container, which is five pickles and then the storages, or plain pickles.
/// Several of those in a row are taken as a list.
pub fn read_pickle(input: &mut (impl BufRead + Seek), objects: &mut Objects) -> Result<Value> {
    let first = pickle::read(input, objects)?;
    if objects.node(first).integer() != Some(LEGACY_MAGIC) {
        let mut all = vec![first];
        while input.fill_buf().is_ok_and(|rest| rest.first() == Some(&0x80)) {
            all.push(pickle::read(input, objects)?);
        }
        return if all.len() == 1 { Ok(first) } else { objects.add(Object::Sequence(all)) };
    }
    let mut next = || pickle::read(input, objects);
    let (_version, _system, root, keys) = (next()?, next()?, next()?, next()?);
    let storages = storages(objects);
    let in_order = objects.node(keys).items().map(|key| storages.get(key.text()?));
    for storage in in_order.collect::<Vec<_>>() {
        let storage = storage.ok_or_else(|| damaged("it lists a storage that it does not use"))?;
        let mut count = [0; 8];
        input.read_exact(&mut count).map_err(damaged)?;
        if u64::from_le_bytes(count) != storage.count {
            return Err(damaged("a storage has two lengths"));
        } else if storage.is_wanted() {
            storage.load(input, objects)?;
        } else {
            let bytes = storage.count.checked_mul(storage.element_bytes);
            let bytes = bytes.and_then(|it| it.try_into().ok());
            input.seek_relative(field(bytes, "storage's length")?).map_err(damaged)?;
        }
    }
    Ok(root)
}

pub fn is_tensor(node: Node) -> bool {
    node.calls(REBUILD_TENSOR)
}

/// The contents of `node`, if it is a flat tensor of bytes in a storage that was loaded.
pub fn tensor_bytes(node: Node) -> Result<Option<Vec<u8>>> {
    let [storage, start, shape, strides] = [0, 1, 2, 3].map(|index| node.arguments().at(index));
    if !is_tensor(node) || shape.items().len() != 1 || strides.at(0).integer() != Some(1) {
        return Ok(None);
    }
    let stored = match storage.arguments().at(0).bytes() {
        Some(container) if storage.calls(EMBEDDED_STORAGE) => {
            let mut objects = Objects::default();
            let root = read_pickle(&mut Cursor::new(container), &mut objects)?;
            objects.node(root).bytes()
        }
        _ => storage.bytes(),
    };
    let Some(stored) = stored else { return Ok(None) };
    let view = || stored.get(start.integer::<usize>()?..)?.get(..shape.at(0).integer()?);
    Ok(Some(field(view(), "place in its storage")?.to_vec()))
}

/// A file for `torch.load`, of one byte tensor or of a list of them.
pub fn write(tensors: &[Vec<u8>], as_list: bool) -> Vec<u8> {
    fn tensor<'w>(writer: &'w mut Writer, (key, bytes): (usize, &Vec<u8>)) -> &'w mut Writer {
        let length = bytes.len() as u64;
        writer.call(REBUILD_TENSOR, |it| {
            it.persistent_id(|it| {
                it.text("storage").global(BYTE_STORAGE).text(&key.to_string());
                it.text("cpu").integer(length)
            });
            it.integer(0).tuple(|it| it.integer(length)).tuple(|it| it.integer(1));
            it.boolean(false).call("collections.OrderedDict", |no_hooks| no_hooks)
        })
    }
    let pickle = Writer::pickle(|it| match as_list {
        true => it.list(tensors.iter().enumerate(), tensor),
        false => tensor(it, (0, &tensors[0])),
    });
    let storages = tensors.iter().enumerate().map(|(key, bytes)| (format!("data/{key}"), &**bytes));
    let fixed = [("data.pkl", &*pickle), ("byteorder", b"little"), ("version", b"3\n")];

    let in_memory = "writing to memory cannot fail";
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in fixed.map(|(name, it)| (name.to_owned(), it)).into_iter().chain(storages) {
        let options = SimpleFileOptions::default().with_alignment(64);
        archive.start_file(format!("state/{name}"), options).expect(in_memory);
        archive.write_all(bytes).expect(in_memory);
    }
    archive.finish().expect(in_memory).into_inner()
}

struct Storage {
    is_bytes: bool,
    element_bytes: u64,
    count: u64,
    /// The persistent ids that refer to it.
    uses: Vec<Value>,
}

/// By key. A persistent id is `("storage", class, key, location, count)`.
fn storages(objects: &Objects) -> HashMap<String, Storage> {
    let mut storages = HashMap::new();
    for node in objects.nodes() {
        if let Some(id) = node.persistent_id()
            && let (Some(class), Some(key), Some(count)) =
                (id.at(1).global(), id.at(2).text().filter(|it| it.len() <= 64), id.at(4).integer())
        {
            let (is_bytes, element_bytes) = (class == BYTE_STORAGE, element_bytes(class));
            let new = Storage { is_bytes, element_bytes, count, uses: Vec::new() };
            storages.entry(key.to_owned()).or_insert(new).uses.push(node.value);
        }
    }
    storages
}

fn element_bytes(class: &str) -> u64 {
    match class.trim_start_matches("torch.").trim_end_matches("Storage") {
        "ComplexDouble" => 16,
        "Double" | "Long" | "ComplexFloat" => 8,
        "Float" | "Int" | "QInt32" => 4,
        "Half" | "BFloat16" | "Short" => 2,
        _ => 1,
    }
}

impl Storage {
    fn is_wanted(&self) -> bool {
        self.is_bytes && self.count <= LOADED_STORAGE_BYTES
    }

    /// Puts the bytes in the place of each reference to them.
    fn load(&self, input: &mut dyn BufRead, objects: &mut Objects) -> Result<()> {
        objects.charge(self.count as usize * self.uses.len())?;
        let mut bytes = Vec::new();
        input.take(self.count).read_to_end(&mut bytes).map_err(damaged)?;
        if bytes.len() as u64 != self.count {
            return Err(damaged("a tensor is cut short"));
        }
        for &reference in &self.uses {
            *objects.get_mut(reference).expect("it is an object") = Object::Bytes(bytes.clone());
        }
        Ok(())
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(InvalidArgument, "the torch.save file is truncated or damaged: {cause}")
}
