// The host follows each source with these checks of its own copies of the structs (runtime/params.rs). A field whose
// name, place or type differs on the two sides is then a compile error. Only `const` and an int's sign may differ.
#pragma once
#include "prelude.cuh"

template <typename A, typename B> constexpr bool SAME_TYPE = false;
template <typename A> constexpr bool SAME_TYPE<A, A> = true;

template <typename T> struct AsOnHost { using Type = T; };
template <typename T> struct AsOnHost<const T*> { using Type = T*; };
template <> struct AsOnHost<int> { using Type = u32; };

// NVRTC has no offsetof, but its front end has this builtin.
#define FIELD_OFFSET(Struct, field) __INTADDR__(&((Struct*)0)->field)

#define CHECK_FIELD(Struct, field, HostType, offset)                                                              \
    static_assert(SAME_TYPE<AsOnHost<decltype(Struct::field)>::Type, HostType>,                                   \
                  #Struct "::" #field " has another type on the host");                                           \
    static_assert(FIELD_OFFSET(Struct, field) == offset, #Struct "::" #field " has another place on the host");

// The structured binding compiles only if the host names every field.
#define CHECK_STRUCT(Struct, bytes, ...)                                                                          \
    static_assert(sizeof(Struct) == bytes, #Struct " has another size on the host");                              \
    DEVICE void check_field_count(const Struct& value) { [[maybe_unused]] const auto& [__VA_ARGS__] = value; }

#define CHECK_KERNEL(kernel, Params) \
    static_assert(SAME_TYPE<decltype(kernel), void(Params)>, #kernel " takes other parameters than " #Params);
