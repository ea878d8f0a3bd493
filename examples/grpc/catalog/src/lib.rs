//! The messages, client and server of `catalog.proto`.

tonic::include_proto!("shop");

/// The encoded `FileDescriptorSet`.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
