// Structs that IoTDB's services share. Names, field ids and types are IoTDB's; fields that go unused here are left out.

struct TEndPoint {
  1: required string ip
  2: required i32 port
}

struct TSStatus {
  1: required i32 code  // 200 is success
  2: optional string message
  4: optional TEndPoint redirectNode
}

// What a peer answers, in place of a result, to a call that it cannot make sense of.
struct TApplicationError {
  1: optional string message
  2: optional i32 type
}
