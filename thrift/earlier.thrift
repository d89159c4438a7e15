// Where releases before 2.0.10 differ from ainode.thrift. A decoder skips a field whose type on the wire is not
// the declared one, so reading a request again as one of these shows which release sent it.

include "common.thrift"

struct TEarlierForecastReq {
  4: optional map<string, string> optionsUpTo206  // always set, and asks for a TEarlierForecastResp
  6: optional map<string, string> optionsOf208
}

struct TEarlierForecastResp {
  1: required common.TSStatus status
  2: required binary forecastResult
}

struct TWindowParams {
  1: required i32 windowInterval
  2: required i32 windowStep
}

struct TEarlierInferenceReq {
  3: optional TWindowParams windowUpTo206
  4: optional map<string, string> attributesUpTo206
  6: optional TWindowParams windowOf201
  7: optional map<string, string> attributesOf201
}

// 2.0.6. The call has no argument to tell the release by, so `ain_iotdb_version` chooses this reply.
struct TEarlierShowAIDevicesResp {
  1: required common.TSStatus status
  2: required list<string> deviceIdList
}
