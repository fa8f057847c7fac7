import hydra


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    return config.x * config.y


main()
