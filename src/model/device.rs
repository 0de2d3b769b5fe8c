//! Devices as a job sees them, singly and in sets.

use std::{collections::BTreeMap, fmt, str::FromStr};

use super::names::{check_node, check_text};
use crate::base::error::{Error, Result, ensure, error};
use crate::base::limits::{DECLARED_DEVICES, DECLARED_TYPES, DEVICE_TYPE_BYTES};

const CPU: &str = "cpu";

/// A device on a node, such as `cuda:1` on `node0`.
///
/// ```
/// let device = "GPU:1".parse::<seedbank::Device>()?.on_node("node0")?;
/// assert_eq!(device.to_string(), "cuda:1@node0");
/// # Ok::<(), seedbank::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Device {
    node: String,
    device_type: String,
    index: i64,
}

impl Device {
    /// A device on the node with the empty label. `device_type` is `cpu`, `cuda`, `xpu` or any
    /// other identifier; letter case is ignored and `gpu` means `cuda`.
    pub fn new(device_type: &str, index: i64) -> Result<Self> {
        let device_type = self::device_type(device_type)?;
        ensure!(
            index >= 0,
            InvalidArgument,
            "the device index {index} is negative; resolve the current device before calling"
        );
        Ok(Self { node: String::new(), device_type, index })
    }

    /// The same device on another node. A label is logical, so that a job can move between hosts.
    pub fn on_node(self, label: impl Into<String>) -> Result<Self> {
        let node = label.into();
        check_node(&node)?;
        Ok(Self { node, ..self })
    }

    /// The node's label, which may be empty.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// The type, in lower case.
    pub fn device_type(&self) -> &str {
        &self.device_type
    }

    /// The index among the node's devices of this type, zero or more.
    pub fn index(&self) -> i64 {
        self.index
    }

    /// The device without its node, as `FromStr` reads it.
    pub(crate) fn local_name(&self) -> String {
        match self.index {
            0 if self.is_cpu() => CPU.to_owned(),
            index => format!("{}:{index}", self.device_type),
        }
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.device_type == CPU
    }
}

/// Reads `cpu` or `TYPE:INDEX`.
impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((device_type, index)) = text.split_once(':') else {
            // Taking `cuda` for `cuda:0` would quietly give every rank the same generator.
            let device = Self::new(text, 0)?;
            ensure!(device.is_cpu(), InvalidArgument, "the device needs an index, as in {text}:0");
            return Ok(device);
        };
        let index = index.parse().map_err(|_| {
            error!(InvalidArgument, "the device index {index:?} is not a whole number below 2^63")
        })?;
        Self::new(device_type, index)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.local_name())?;
        if !self.node.is_empty() {
            write!(f, "@{}", self.node)?;
        }
        Ok(())
    }
}

/// Checks a device type and returns its one spelling.
pub(crate) fn device_type(text: &str) -> Result<String> {
    check_text("device type", text, DEVICE_TYPE_BYTES)?;
    let is_identifier = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    ensure!(
        is_identifier,
        InvalidArgument,
        "the device type {text:?} is not an identifier such as \"cpu\", \"cuda\" or \"xpu\""
    );
    let lower = text.to_ascii_lowercase();
    Ok(if lower == "gpu" { "cuda".to_owned() } else { lower })
}

/// Checks all that one node has declared.
pub(crate) fn check_device_counts(counts: &BTreeMap<String, u32>) -> Result<()> {
    ensure!(
        counts.len() <= DECLARED_TYPES,
        InvalidArgument,
        "a node may declare at most {DECLARED_TYPES} device types"
    );
    for (device_type, &count) in counts {
        ensure!(
            count <= DECLARED_DEVICES,
            InvalidArgument,
            "a node may declare at most {DECLARED_DEVICES} {device_type} devices, not {count}"
        );
    }
    Ok(())
}

/// The devices that a call such as [`Run::manual_seed_all`](crate::Run::manual_seed_all) acts on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceSet {
    node: Option<String>,
    device_type: Option<String>,
}

impl DeviceSet {
    /// Every device of the run but the CPUs, which `torch.cuda` leaves alone too.
    pub fn accelerators() -> Self {
        Self::default()
    }

    /// Every device of one type, which may be `cpu`.
    pub fn of_type(device_type: &str) -> Result<Self> {
        Ok(Self { node: None, device_type: Some(self::device_type(device_type)?) })
    }

    /// Narrows the set to one node.
    pub fn on_node(self, label: impl Into<String>) -> Result<Self> {
        let node = label.into();
        check_node(&node)?;
        Ok(Self { node: Some(node), ..self })
    }

    pub(crate) fn new(node: Option<&str>, device_type: Option<&str>) -> Result<Self> {
        let set = device_type.map_or_else(|| Ok(Self::accelerators()), Self::of_type)?;
        match node {
            Some(label) => set.on_node(label),
            None => Ok(set),
        }
    }

    pub(crate) fn node(&self) -> Option<&str> {
        self.node.as_deref()
    }

    pub(crate) fn device_type(&self) -> Option<&str> {
        self.device_type.as_deref()
    }

    /// Whether neither a node nor a type narrows it.
    pub(crate) fn is_whole_run(&self) -> bool {
        *self == Self::accelerators()
    }

    pub(crate) fn has_node(&self, label: &str) -> bool {
        self.node().is_none_or(|own| own == label)
    }

    pub(crate) fn has_type(&self, device_type: &str) -> bool {
        self.device_type().map_or(device_type != CPU, |own| own == device_type)
    }

    pub(crate) fn contains(&self, device: &Device) -> bool {
        self.has_node(device.node()) && self.has_type(device.device_type())
    }

    /// Whether every device that could be in `other` is in this set too.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let nodes = self.node.is_none() || self.node == other.node;
        nodes && other.device_type().map_or(self.device_type.is_none(), |t| self.has_type(t))
    }
}

impl fmt::Display for DeviceSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.device_type {
            Some(device_type) => write!(f, "every {device_type} device")?,
            None => f.write_str("every accelerator")?,
        }
        match &self.node {
            Some(node) => write!(f, " on node {node:?}"),
            None => f.write_str(" of the run"),
        }
    }
}
