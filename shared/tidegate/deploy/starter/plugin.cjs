// A Serverless Devs plugin. It passes the profile's keys in the environment, where `ps` does not show them.
const { spawn } = require("child_process");
const path = require("path");

module.exports = async (inputs, { step }) => {
  // Without -y, fc3 asks before it changes the function. With no terminal it then exits with 0, unchanged.
  if (step === "assume-yes") return { ...inputs, args: [...inputs.args, "-y"] };

  const keys = inputs.credential ?? (await inputs.getCredential());
  const child = spawn("tidegate", ["deploy-step", step, "--config", "tidegate.toml"], {
    cwd: path.dirname(__dirname),
    stdio: ["ignore", "inherit", "inherit"],
    env: {
      ...process.env,
      ALIBABA_CLOUD_ACCESS_KEY_ID: keys.AccessKeyID,
      ALIBABA_CLOUD_ACCESS_KEY_SECRET: keys.AccessKeySecret,
      ALIBABA_CLOUD_SECURITY_TOKEN: keys.SecurityToken ?? "",
    },
  });
  const status = await new Promise((resolve, reject) => child.on("close", resolve).on("error", reject));
  if (status !== 0) throw new Error("Tidegate stopped this command. The reason is printed above.");
  return inputs;
};
